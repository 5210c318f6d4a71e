"""A program or a trainer is pickled as its .kiln file, so a pickle keeps that format's checks and promises."""

import copyreg
import tempfile
from typing import Any

from torchkiln.compiler import load
from torchkiln.program import Program
from torchkiln.training.trainer import Trainer


def _reduced(compiled: Program | Trainer) -> tuple[Any, ...]:
    if isinstance(compiled, Trainer):
        compiled._follower.pass_changes()
    core = compiled._core
    options = core.options()
    return restored, (core.to_bytes(), options.threads or None, options.winograd, options.low_memory)


def restored(data: bytes, threads: int | None, winograd: bool, low_memory: bool) -> Any:
    """Pickles name this function, so it stays where it is."""
    with tempfile.TemporaryFile() as file:  # it has no name, so a kill leaves nothing
        file.write(data)
        file.flush()
        return load(f"/dev/fd/{file.fileno()}", threads, winograd=winograd, low_memory=low_memory, data_parallel=False)


copyreg.pickle(Program, _reduced)
copyreg.pickle(Trainer, _reduced)
