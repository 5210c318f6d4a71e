"""Other runtimes' exported files, cached from one comparison to the next."""

import contextlib
import hashlib
import importlib.metadata
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln import _cache

# Fills an empty folder.
Write = Callable[[Path], object]


@dataclass
class ArtifactCache:
    folder: Path
    # Stands for the model and its inputs.
    fingerprint: str
    # What the reused files took to write, back then.
    reused_seconds: float | None = None

    def discard_unfinished(self, pid: int) -> None:
        """What a process was writing when it was ended."""
        for folder in self.folder.glob(f".unfinished-{pid}-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def files(self, tool: str, packages: Sequence[str], write: Write) -> Path:
        versions = [importlib.metadata.version(package) for package in ("torch", *packages)]
        key = hashlib.sha256(repr((self.fingerprint, versions, _cache.cpu_name())).encode()).hexdigest()[:32]
        entry = self.folder / f"{tool}-{key}"
        if entry.exists():
            self.reused_seconds = (self.reused_seconds or 0) + float((entry / "seconds").read_text())
            return entry / "files"
        with tempfile.TemporaryDirectory(prefix=f".unfinished-{os.getpid()}-", dir=self.folder) as temporary:
            draft = Path(temporary) / "entry"
            (draft / "files").mkdir(parents=True)
            start, reused = time.perf_counter(), self.reused_seconds or 0
            write(draft / "files")
            # One tool may start from another's cached files.
            (draft / "seconds").write_text(str(time.perf_counter() - start + (self.reused_seconds or 0) - reused))
            with contextlib.suppress(OSError):  # another run was first
                draft.rename(entry)
        return entry / "files"
