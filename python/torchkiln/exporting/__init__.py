"""Writes a model for another runtime. `targets` says what a format's module must offer."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torchkiln import precision as precisions
from torchkiln._stages import log
from torchkiln.errors import InputError
from torchkiln.example import Method
from torchkiln.exporting.source import Reduction, Source, Training
from torchkiln.exporting.written import ExportedFile, check_request, write_file
from torchkiln.program import CompiledMethod, Program

__all__ = ["ExportedFile", "export"]


def export(
    model: Any,
    args: Any = None,
    path: str | os.PathLike[str] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    methods: Mapping[str, Any] | None = None,
    max_size: int | None = None,
    cache_length: int | None = None,
    precision: str = "fp32",
    calibration: Any = None,
    max_error: float | None = None,
    train: bool = False,
    loss: Callable[[Any, Any], Any] | str | None = None,
    optimizer: Any = None,
    max_grad_norm: float | None = None,
    check: bool = False,
    metadata: Mapping[str, str] | None = None,
    seed: int | None = None,
    verify: bool = True,
    dump: str | os.PathLike[str] | None = None,
    **options: Any,
) -> ExportedFile:
    """Writes a model in the format that the path's suffix names: .pte, .mlir, .vmfb, .onnx, .tflite or .kiln.

    Args:
        model: As for `torchkiln.compile`, or a `Program` or `Trainer`.
        args: Example positional arguments. Where the model needs none, the path may take their place.
        path: The file to write. An existing one is replaced atomically.
        kwargs, dynamic_shapes, methods, cache_length, metadata, seed, verify: As for `torchkiln.compile`.
        max_size: The upper bound of each dynamic size that has none, such as a trainer's batch. A .pte file needs one.
        precision, calibration, max_error: As for `torchkiln.compile`. A `Program` keeps the precision that it has.
        train: Writes a training step, which returns the results and then the gradients. Each module trains in the
            mode that it is in now. A .kiln file is then a checkpoint.
        loss, max_grad_norm: As for `torchkiln.compile_training`.
        optimizer: Makes the step update the parameters, in place of returning their gradients.
        check: Runs the file in its own runtime against PyTorch, and raises BackendError if they differ. A reduced
            model is compared with its own graph on Kiln's engine.
        dump: A folder to write the graph and the target's own stages to.
        options: The format's own, such as `opset=` for ONNX. docs/export.md lists them.
    """
    if path is None and isinstance(args, str | os.PathLike):
        args, path = None, args
    if not isinstance(path, str | os.PathLike):
        raise InputError("export() needs the file to write, as in torchkiln.export(model, (x,), 'model.onnx').")
    if not train and (loss is not None or optimizer is not None):
        raise InputError("loss= and optimizer= need train=True.")
    if max_grad_norm is not None and optimizer is None:
        raise InputError("max_grad_norm= needs optimizer=.")
    check_request(Path(path), optimizer is not None, options)
    training = Training(loss, optimizer, max_grad_norm) if train else None
    precisions.check(precision, calibration, max_error)
    example = Method(args, kwargs, dynamic_shapes)

    def batches(program: Program, method: CompiledMethod) -> tuple[Any, Method | None]:
        return calibration, source.example_for(method.name)

    reduction = None if precision == "fp32" else Reduction(precision, max_error, batches)
    source = Source(
        model,
        example,
        methods,
        training,
        metadata,
        seed,
        verify,
        reduction,
        cache_length,
        [Path(path).suffix],
        max_size,
    )
    written = write_file(source, Path(path), None if dump is None else Path(dump), options)
    if check:
        from torchkiln.exporting.checking import check_file

        log.info("%s", check_file(source, written))
    return written
