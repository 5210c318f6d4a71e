"""Checks the keywords that compiling and loading share."""

from collections.abc import Mapping

from torchkiln import _core, _seeds
from torchkiln._stages import Stages
from torchkiln.errors import InputError

_MAX_THREADS = 256


def run_options(threads: int | None, winograd: bool, low_memory: bool = False) -> _core.RunOptions:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MAX_THREADS):
        raise InputError(f"threads is {threads!r}, but must be a whole number from 1 to {_MAX_THREADS}.")
    return _core.RunOptions(threads or 0, bool(winograd), bool(low_memory))


def compile_options(
    run: _core.RunOptions, stages: Stages, metadata: Mapping[str, str] | None = None, seed: int | None = 0
) -> _core.CompileOptions:
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise InputError(f"metadata maps strings to strings, but has {key!r}: {value!r}.")
    options = _core.CompileOptions(run)
    options.metadata = dict(metadata or {})
    options.seed = ~_seeds.spare() if seed is None else seed % 2**63  # a negative one stands for none
    options.on_stage = stages.finished
    return options
