"""A program or a trainer is pickled as its .kiln file, so a pickle keeps that format's checks and promises."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchkiln import _core


def reduced(save: Callable[[Path], None], options: _core.RunOptions) -> tuple[Any, ...]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "pickled.kiln"
        save(path)
        return restored, (path.read_bytes(), options.threads or None, options.winograd, options.low_memory)


def restored(data: bytes, threads: int | None, winograd: bool, low_memory: bool) -> Any:
    """Pickles name this function, so it stays where it is."""
    from torchkiln.compiler import load

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "pickled.kiln"
        path.write_bytes(data)
        return load(path, threads, winograd=winograd, low_memory=low_memory, data_parallel=False)
