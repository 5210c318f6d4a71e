"""Opens a file that Kiln wrote, in the runtime that it is for."""

import os
from pathlib import Path
from typing import Any

from torchkiln import compiler
from torchkiln.errors import InputError
from torchkiln.exporting import targets
from torchkiln.exporting.written import read_file


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    winograd: bool = True,
    low_memory: bool = False,
    data_parallel: bool | None = None,
) -> Any:
    """Opens a .kiln file as a `Program` or, if it is a checkpoint, a `Trainer`. It needs no PyTorch.

    An exported .onnx or .tflite file, or a language model's .pte file, opens in its own runtime, as with
    `ExportedFile.load`.

    Args:
        path: The file to open.
        threads, winograd, low_memory: As for `torchkiln.compile`, since a file holds nothing about kernels.
        data_parallel: For a checkpoint, as for `torchkiln.compile_training`.
    """
    if Path(path).suffix.lower() not in targets.FORMATS:
        return compiler.load(path, threads, winograd=winograd, low_memory=low_memory, data_parallel=data_parallel)
    if not winograd or low_memory or data_parallel:
        raise InputError(f"winograd, low_memory and data_parallel are for Kiln's engine, which does not run '{path}'.")
    return read_file(Path(path)).load(threads)
