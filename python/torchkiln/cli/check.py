"""`--check`: compares a program with PyTorch over several calls, and at the bounds of its dynamic sizes."""

from collections.abc import Callable, Sequence
from typing import Any

from torchkiln import _arrays
from torchkiln._arrays import Array
from torchkiln.cli import terminal
from torchkiln.cli.compiling import CompiledModel
from torchkiln.errors import Error
from torchkiln.precision import BFLOAT16_RTOL, BFLOAT16X3_RTOL, FLOAT16_RTOL, INT4_RTOL, INT8_RTOL
from torchkiln.program import CompiledMethod
from torchkiln.verify.arrays import largest_error, leaves_of, tolerance_of
from torchkiln.verify.calls import call_with, calls_for, copy_of

_REDUCED_TOLERANCES = {
    "bf16x3": BFLOAT16X3_RTOL,
    "bf16": BFLOAT16_RTOL,
    "fp16": FLOAT16_RTOL,
    "int8": INT8_RTOL,
    "int4": INT4_RTOL,
}


def eager_method(compiled: CompiledModel, name: str) -> Callable[..., Any]:
    """On a copy of the model, which may change its own buffers."""
    import torch

    from torchkiln.capture.eager import returning_no_cache

    assert compiled.named is not None
    (module,) = copy_of(compiled.named.module)

    def function(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), returning_no_cache(module, (args, kwargs)):
            return (module if name == "forward" else getattr(module, name))(*args, **kwargs)

    return function


def _first_difference(
    compiled: CompiledModel, method: CompiledMethod, arrays: Sequence[Array], tolerance: float
) -> str:
    from torchkiln.verify.first_difference import first_difference  # needs PyTorch

    assert compiled.named is not None
    call = method.signature.unflatten([_arrays.to_torch(array.copy()) for array in arrays])
    return first_difference(compiled.named.module, method.name, call, tolerance, compiled.program.threads)


def check(compiled: CompiledModel, name: str, first: list[Array]) -> None:
    method = compiled.program.clone().method(name)
    if "random" in method.signature.operators:
        raise Error("--check cannot compare a model that draws random numbers. Put it in evaluation mode.")
    in_torch = compiled.named is not None
    # Running a .pt2 file in PyTorch would mean unpickling it.
    judge = "PyTorch" if in_torch else "Kiln's reference interpreter (a file holds no PyTorch model)"
    oracle = eager_method(compiled, name) if in_torch else compiled.program.clone().method(name).run_reference
    precision = compiled.program.precision
    tolerance = max(tolerance_of(method), _REDUCED_TOLERANCES.get(precision, 0))
    calls = list(calls_for(compiled.program.clone().method(name), first, 3 if in_torch else 2))
    worst, labels = 0.0, []
    # Made-up inputs may lie outside the ranges that int8 was calibrated for.
    for label, arrays in calls[:1] if precision == "int8" else calls:
        with terminal.working(f"Checking with {label}"):
            got = list(leaves_of(call_with(method, method, arrays, in_torch)()))
            try:
                expected = list(leaves_of(call_with(oracle, method, arrays, in_torch)()))
            except (RuntimeError, ValueError, IndexError, AssertionError) as failure:
                raise Error(f"With {label}, Kiln gives a result but PyTorch fails: {failure}") from failure
        error = largest_error(got, expected)
        if not error <= tolerance:
            place = (
                f" {_first_difference(compiled, method, arrays, tolerance)}" if in_torch and precision == "fp32" else ""
            )
            raise Error(
                f"With {label}, the result differs from {judge}: the error is {error:.2g} of the "
                f"largest value, past {tolerance:g}.{place}"
            )
        worst = max(worst, error)
        labels.append(label)
    terminal.say(f"check: matches {judge} on {len(labels)} calls; largest error {worst:.1e} of the largest value")
    if bounds := [label for label in labels if "=" in label]:
        terminal.say(f"       including {'; '.join(bounds)}")
