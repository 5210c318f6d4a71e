"""Files that Python writes."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from torchkiln import _core
from torchkiln.errors import FileError, InputError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Takes the place of `path` at the end, so that a failure or a kill leaves the old file whole."""
    atomic = _core.AtomicFile(path)
    try:
        with open(atomic.descriptor, "wb", closefd=False) as file:
            yield file
        atomic.commit()
    except OSError as error:
        raise FileError(f"Cannot write '{path}': {error.strerror or error}.") from None
    finally:
        atomic.discard()


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"Cannot make the folder '{path}': {error.strerror}.") from None


def refuse_overwriting(output: Path, inputs: Iterable[Path]) -> None:
    for given in inputs:
        with contextlib.suppress(OSError):  # one of them does not exist
            if given.samefile(output):
                raise InputError(f"Writing '{output}' would overwrite the input '{given}'. Choose another file.")
