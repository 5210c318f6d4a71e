"""A program or a trainer is pickled as its .kiln file, so a pickle keeps that format's checks and promises."""

import tempfile
from typing import Any

from torchkiln import _core


def reduced(core: _core.Program | _core.Trainer) -> tuple[Any, ...]:
    options = core.options()
    return restored, (core.to_bytes(), options.threads or None, options.winograd, options.low_memory)


def restored(data: bytes, threads: int | None, winograd: bool, low_memory: bool) -> Any:
    """Pickles name this function, so it stays where it is."""
    from torchkiln.compiler import load

    with tempfile.TemporaryFile() as file:  # it has no name, so a kill leaves nothing
        file.write(data)
        file.flush()
        return load(f"/dev/fd/{file.fileno()}", threads, winograd=winograd, low_memory=low_memory, data_parallel=False)
