"""The formats that Kiln writes. Each has a module, imported on first use, which is a `Target`."""

import argparse
import importlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from torchkiln import _core
from torchkiln._arrays import Array
from torchkiln.errors import InputError

_MODULES = {
    ".pte": "torchkiln.exporting.executorch",
    ".vmfb": "torchkiln.exporting.iree",
    ".mlir": "torchkiln.exporting.stablehlo",
    ".onnx": "torchkiln.exporting.onnx",
    ".tflite": "torchkiln.exporting.litert",
    ".kiln": "torchkiln.exporting.native",
}
SUFFIXES = tuple(_MODULES)
# All but Kiln's own.
FORMATS = {
    ".pte": _core.ExportFormat.EXECUTORCH,
    ".onnx": _core.ExportFormat.ONNX,
    ".tflite": _core.ExportFormat.LITERT,
    ".mlir": _core.ExportFormat.STABLEHLO,
    ".vmfb": _core.ExportFormat.STABLEHLO,
}


class Runner(Protocol):
    """A written file, loaded in its own runtime."""

    def run(self, method: str, inputs: Sequence[Array]) -> list[Array]:
        """Takes a dense array for each of the method's `inputs`, and gives one for each of its `outputs`, gradients
        included. An input that the method changes is changed in place. State carries over to the next call.
        uint16 stands for bfloat16. A failure of the runtime is a BackendError."""

    def state(self) -> dict[str, Array]:
        """Copies of the present state, by Kiln's names. Only a target that takes an optimiser needs this."""


class Target(Protocol):
    # Whether it can hold a step that updates the parameters itself, and not only one that returns gradients.
    TAKES_OPTIMIZER: bool
    # Whether its random numbers are those that Kiln's engine draws from the same seed.
    DRAWS_AS_KILN: bool

    # `write(model: _core.Model, path: Path, dump: Path | None, *, ...) -> None` writes an optimised model atomically.
    # Its keyword-only parameters are the target's options. With `dump`, such as out/inf, it leaves its stages in
    # files or folders whose names start with out/inf_.
    write: Callable[..., None]

    def open_runner(self, path: Path, methods: Sequence[_core.MethodSpec], threads: int | None = None) -> Runner:
        """It may take further keywords of its own."""

    # `read_metadata(path: Path) -> dict[str, str]`, where the module has it, lets `torchkiln.load` open the file.

    def add_arguments(self, group: argparse._ArgumentGroup) -> None:
        """Flags for `kiln export`, each with an option's name as its `dest` and no default. This imports no runtime."""


def target_for(suffix: str) -> Target:
    if suffix.lower() not in SUFFIXES:
        raise InputError(f"Kiln cannot write a '{suffix}' file. The suffix must be one of: {', '.join(SUFFIXES)}.")
    return cast(Target, importlib.import_module(_MODULES[suffix.lower()]))


def all_targets() -> list[Target]:
    return [target_for(suffix) for suffix in SUFFIXES]


def option_names(target: Target) -> list[str]:
    return [p.name for p in inspect.signature(target.write).parameters.values() if p.kind is p.KEYWORD_ONLY]


def check_options(suffix: str, options: dict[str, Any]) -> None:
    known = option_names(target_for(suffix))
    for name in options:
        if name not in known:
            raise InputError(f"A {suffix} file has no option '{name}'. Its options are: {', '.join(known) or 'none'}.")
