"""What is kept on disk between runs. Any of it may be deleted at any time."""

import functools
import hashlib
import os
import platform
import sys
from pathlib import Path

from torchkiln import _core


def folder(purpose: str) -> Path:
    """It may not exist yet."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln"
    return Path(os.environ.get("KILN_CACHE") or usual) / purpose


@functools.cache
def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" not in facts:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts.get('cpu family', '?')}, model {facts.get('model', '?')})"


def key_for_build(*parts: object) -> str:
    """Another build of Kiln gives other keys."""
    build = Path(_core.__file__).stat()
    return hashlib.sha256(repr((build.st_size, build.st_mtime_ns, parts)).encode()).hexdigest()[:32]


def key_of(*parts: object) -> str:
    """Another build of Kiln or of PyTorch gives other keys."""
    return key_for_build(getattr(sys.modules.get("torch"), "__version__", ""), parts)
