"""`--check`: compares a program with PyTorch over several calls, and at the bounds of its dynamic sizes."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from torchkiln import _arrays
from torchkiln._arrays import Array
from torchkiln.cli import inputs, terminal
from torchkiln.cli.subject import Subject
from torchkiln.errors import Error, InputError
from torchkiln.precision import BFLOAT16_RTOL, INT4_RTOL, INT8_RTOL
from torchkiln.program import CompiledMethod
from torchkiln.specs import Dim
from torchkiln.structure import Output

# Of the largest expected magnitude.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
_TOLERANCE = 1e-4
_REDUCED_TOLERANCES = {"bf16": BFLOAT16_RTOL, "int8": INT8_RTOL, "int4": INT4_RTOL}
# An upper bound past this many elements of inputs and results is approached rather than reached.
_MAX_ELEMENTS = 2**24
_SEARCH_STEPS = 64
_DRAWS = 4


def as_numpy(value: Any) -> Array:
    return _arrays.to_numpy(_arrays.view_of(value, "A result")) if hasattr(value, "shape") else np.asarray(value)


def leaves_of(value: Any) -> Iterator[Array]:
    if isinstance(value, dict | Output):
        value = list(value.values())
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, field) for field in value.__dataclass_fields__]
    if isinstance(value, tuple | list):
        for item in value:
            yield from leaves_of(item)
    elif value is not None and not isinstance(value, str):
        yield as_numpy(value)


def relative_error(got: Array, expected: Array) -> float:
    """The largest difference over the largest expected magnitude. NaN, infinities and integers must match exactly."""
    if got.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(got, expected) else math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    difference = np.abs(got[finite].astype(np.float64) - expected[finite]).max(initial=0)
    scale = float(np.abs(expected[finite]).max(initial=0))
    return float(difference / scale if scale else difference)


def largest_error(got: Sequence[Array], expected: Sequence[Array]) -> float:
    return max(map(relative_error, got, expected), default=0.0) if len(got) == len(expected) else math.inf


def tolerance_of(method: CompiledMethod) -> float:
    return max((_TOLERANCES.get(spec.dtype, _TOLERANCE) for spec in method.inputs + method.outputs), default=_TOLERANCE)


def call_with(
    function: Callable[..., Any], method: CompiledMethod, arrays: Sequence[Array], in_torch: bool
) -> Callable[[], Any]:
    """A call on copies of the arrays, which gives the results and what became of the copies."""
    tensors: list[Any] = [array.copy() for array in arrays]
    if in_torch:
        halves = [spec.dtype == "bfloat16" for spec in method.inputs]
        tensors = [
            _arrays.to_torch(_arrays.as_bfloat16(t) if half else t) for t, half in zip(tensors, halves, strict=True)
        ]
    args, kwargs = method.signature.unflatten(tensors)
    return lambda: (function(*args, **kwargs), tensors)


def _fits(method: CompiledMethod, sizes: Sequence[int]) -> bool:
    shapes = method.input_shapes(sizes)
    values = dict(zip(method.signature.sizes, sizes, strict=True))
    results = [
        [values.get(size, 1) if isinstance(size, Dim) else size for size in spec.shape] for spec in method.outputs
    ]
    return shapes is not None and sum(map(math.prod, shapes + results)) <= _MAX_ELEMENTS


def _sizes_at_bounds(method: CompiledMethod) -> Iterator[list[int]]:
    """For each dynamic size, the least and the greatest value that the method takes with the others typical."""
    typical = inputs.typical_sizes(method)
    for index, dim in enumerate(method.signature.sizes):
        top = 2 * typical[index] + 1 if dim.max is None else dim.max
        moved = lambda value, index=index: [*typical[:index], value, *typical[index + 1 :]]  # noqa: E731
        lowest = range(max(dim.min, 1), max(dim.min, 1) + _SEARCH_STEPS)
        highest = ((top >> halvings) - step for halvings in range(top.bit_length()) for step in range(_SEARCH_STEPS))
        for values in (lowest, highest):
            if (found := next((moved(v) for v in values if v > 0 and _fits(method, moved(v))), None)) is not None:
                yield found


def _new_inputs(method: CompiledMethod, first: list[Array], generator: np.random.Generator) -> tuple[str, list[Array]]:
    """Only the method can say which whole numbers it takes, so it is tried on them."""
    whole = [index for index, array in enumerate(first) if array.dtype.kind != "f" and array.size]
    for _ in range(_DRAWS):
        arrays = [inputs.varied(array, generator) for array in first]
        if not whole:
            return "new random inputs", arrays
        if all(np.array_equal(arrays[index], first[index]) for index in whole):
            continue
        with contextlib.suppress(InputError):
            call_with(method, method, arrays, in_torch=False)()
            return "new random inputs", arrays
    kept = [first[index] if index in whole else array for index, array in enumerate(arrays)]
    return "new floats and the same integers", kept


def calls_for(method: CompiledMethod, first: list[Array], count: int) -> Iterator[tuple[str, list[Array]]]:
    """It may call `method`, and so change its state."""
    generator = np.random.default_rng(1)
    yield "the inputs above", first
    for _ in range(count - 1):
        yield _new_inputs(method, first, generator)
    for sizes in _sizes_at_bounds(method) if method.signature.sizes else ():
        label = ", ".join(f"{dim.name} = {size}" for dim, size in zip(method.signature.sizes, sizes, strict=True))
        yield label, inputs.made_up_inputs(method, sizes, generator)


def copy_of(module: Any, *others: Any) -> Any:
    """Deep copies of all. `weight_norm` and pruning leave computed tensors on a module, which `deepcopy` refuses."""
    held = (value for part in module.modules() for value in vars(part).values())
    computed = {id(value): value.detach().clone() for value in held if getattr(value, "grad_fn", None) is not None}
    return copy.deepcopy((module, *others), computed)


def eager_method(subject: Subject, name: str) -> Callable[..., Any]:
    """On a copy of the model, which may change its own buffers."""
    import torch

    assert subject.named is not None
    (module,) = copy_of(subject.named.module)
    function: Callable[..., Any] = torch.no_grad()(module if name == "forward" else getattr(module, name))
    return function


def _first_difference(subject: Subject, method: CompiledMethod, arrays: Sequence[Array], tolerance: float) -> str:
    from torchkiln.verify.first_difference import first_difference  # needs PyTorch

    assert subject.named is not None
    call = method.signature.unflatten([_arrays.to_torch(array.copy()) for array in arrays])
    return first_difference(subject.named.module, method.name, call, tolerance, subject.program.threads)


def check(subject: Subject, name: str, first: list[Array]) -> None:
    method = subject.program.clone().method(name)
    if "random" in method.signature.operators:
        raise Error("--check cannot compare a model that draws random numbers. Put it in evaluation mode.")
    in_torch = subject.named is not None
    # Running a .pt2 file in PyTorch would mean unpickling it.
    judge = "PyTorch" if in_torch else "Kiln's reference interpreter (a file holds no PyTorch model)"
    oracle = eager_method(subject, name) if in_torch else subject.program.clone().method(name).run_reference
    precision = subject.program.precision
    tolerance = max(tolerance_of(method), _REDUCED_TOLERANCES.get(precision, 0))
    calls = list(calls_for(subject.program.clone().method(name), first, 3 if in_torch else 2))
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
                f" {_first_difference(subject, method, arrays, tolerance)}" if in_torch and precision == "fp32" else ""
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
