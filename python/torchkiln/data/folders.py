"""The files in a folder of data."""

from collections.abc import Iterator
from pathlib import Path


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name == "__MACOSX"


def files_in(folder: Path, outer: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """In order, at any depth, without hidden ones. Follows links, but not back to a folder that it is in."""
    if (real := folder.resolve()) in outer:
        return
    for child in sorted(folder.iterdir()):
        if not _is_hidden(child):
            yield from files_in(child, outer | {real}) if child.is_dir() else [child]
