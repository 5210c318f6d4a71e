"""A converter that pins its own versions, and so may live in another environment."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from torchkiln.errors import BackendError

_SCRIPTS = Path(__file__).with_name("scripts")
_VERSIONS = "import importlib.metadata, sys; print(*map(importlib.metadata.version, sys.argv[1:]))"


@functools.cache
def _versions(python: str, packages: tuple[str, ...]) -> list[str]:
    return subprocess.run([python, "-I", "-c", _VERSIONS, *packages], capture_output=True, text=True).stdout.split()


@dataclass(frozen=True)
class OtherPython:
    # The environment variable that names the interpreter.
    variable: str
    packages: tuple[str, ...]
    # What to give pip.
    requirement: str

    @property
    def _path(self) -> str:
        return os.fspath(Path(os.environ.get(self.variable) or sys.executable).absolute())

    def versions(self) -> list[str]:
        """Empty unless all the packages are installed."""
        return _versions(self._path, self.packages)

    @property
    def install(self) -> str:
        return f"python -m venv DIR && DIR/bin/pip install {self.requirement} && export {self.variable}=DIR/bin/python"

    def obstacle(self) -> str | None:
        try:
            return None if self.versions() else f"{self.packages[0]} not installed: {self.install}"
        except OSError as error:
            return f"{self.variable} cannot be run: {error.strerror}"

    def command(self, script: str, *arguments: object) -> list[str]:
        return [self._path, "-I", os.fspath(_SCRIPTS / script), *map(str, arguments)]

    def failure(self, output: str) -> BackendError:
        """From the end of a traceback."""
        lines = output.rpartition("Traceback (most recent call last):")[2].strip().splitlines()
        message = [line for line in lines[1:] if not line.startswith(" ")] or lines[-1:]
        return BackendError(f"{self.packages[0]} failed: {' '.join(message)}")
