"""StableHLO. A file is MLIR text for `iree-compile`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchkiln import _core
from torchkiln._cleanup import temporary_folder
from torchkiln.exporting.iree_compiler import CompilerOptions, compile_mlir
from torchkiln.exporting.iree_runner import IreeRunner

TAKES_OPTIMIZER = True
DRAWS_AS_KILN = True


def write(model: _core.Model, path: Path, dump: Path | None, *, external_data: bool = False) -> None:
    _core.write_stablehlo(model, os.fspath(path), _core.StableHloOptions(bool(external_data)))


def add_arguments(group: argparse._ArgumentGroup) -> None:
    """It shares --external-data with ONNX."""


def open_runner(
    path: Path, methods: Sequence[_core.MethodSpec], threads: int | None = None, **options: Any
) -> IreeRunner:
    """Compiles it first, with the options of a .vmfb file."""
    with temporary_folder() as folder:
        compiled = folder / "model.vmfb"
        compile_mlir(path, compiled, CompilerOptions(**options))
        return IreeRunner(compiled, methods, threads, options.get("device", "cpu"))
