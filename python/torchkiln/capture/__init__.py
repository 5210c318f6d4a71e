"""Runs `torch.export`, and hands its result to the C++ importer. Only this package and the models need PyTorch."""

from collections.abc import Mapping
from typing import Any

import torch

from torchkiln.capture.audit import Audit, Capture
from torchkiln.capture.serialize import serialize
from torchkiln.capture.tracing import trace
from torchkiln.capture.wrappers import MethodOf, OtherModule
from torchkiln.errors import InputError
from torchkiln.example import Method


def _examples(example: Method, methods: Mapping[str, Any] | None) -> dict[str, Method]:
    examples = {name: given if isinstance(given, Method) else Method(given) for name, given in (methods or {}).items()}
    if example.args is not None or example.kwargs is not None:
        if "forward" in examples:
            raise InputError("The example for forward() was given twice: as the arguments, and in methods.")
        examples = {"forward": example, **examples}
    if not examples:
        raise InputError("Compiling an nn.Module needs example inputs, as in torchkiln.compile(model, (x,)).")
    return examples


def _module_for(model: Any, name: str, given: Method) -> Any:
    if isinstance(given, OtherModule):
        return given.module
    return model if name == "forward" else MethodOf(model, name)


def capture_methods(
    model: Any, example: Method, methods: Mapping[str, Any] | None, for_training: bool = False, every_path: bool = False
) -> Capture:
    """With `every_path`, both sides of the model's branches on sizes are captured, which not every target can run."""
    if isinstance(model, torch.export.ExportedProgram):
        model = {"forward": model}
    if (
        isinstance(model, Mapping)
        and model
        and all(isinstance(p, torch.export.ExportedProgram) for p in model.values())
    ):
        if example.dynamic_shapes is not None or methods:
            raise InputError("An ExportedProgram is already captured, so its shapes and methods cannot be chosen here.")
        return Capture(serialize(name, program) for name, program in model.items())
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            "The model must be an nn.Module, an ExportedProgram, a file or a model's name, but is a "
            f"{type(model).__name__}."
        )
    examples = _examples(example, methods).items()
    return Audit(for_training, every_path).run(
        lambda audit: [trace(name, _module_for(model, name, given), given, audit) for name, given in examples]
    )
