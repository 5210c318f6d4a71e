"""Files that Python writes."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from torchkiln.errors import FileError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes beside `path` and takes its place at the end, so that a failure leaves the old file whole."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise FileError(f"Cannot write '{path}': it is not a regular file.")
    temporary = target.with_name(f".kiln-{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise FileError(f"Cannot write '{path}': {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
