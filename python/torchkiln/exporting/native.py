"""Kiln's own format as a target."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from torchkiln import _core, _options
from torchkiln._arrays import Array

TAKES_OPTIMIZER = True
DRAWS_AS_KILN = True


def write(model: _core.Model, path: Path, dump: Path | None) -> None:
    model.to_program(_options.run_options(1, True)).save(os.fspath(path))


class EngineRunner:
    def __init__(self, core: _core.Program | _core.Trainer) -> None:
        self._core = core

    def run(self, method: str, inputs: Sequence[Array]) -> list[Array]:
        if isinstance(self._core, _core.Trainer):
            return self._core.step(list(inputs))
        return self._core.run(method, list(inputs))

    def state(self) -> dict[str, Array]:
        return self._core.state_dict()


def open_runner(path: Path, methods: Sequence[_core.MethodSpec], threads: int | None = None) -> EngineRunner:
    core = _core.load(os.fspath(path), _options.run_options(threads, True))
    if isinstance(core, _core.Program):
        core.keep_seed()  # as the other runtimes do
    return EngineRunner(core)


def add_arguments(group: argparse._ArgumentGroup) -> None:
    """It has no options."""
