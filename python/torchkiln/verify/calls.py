"""The calls that a check makes: on new random inputs, and at the bounds of the dynamic sizes."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from torchkiln import _arrays
from torchkiln._arrays import Array
from torchkiln.data import random_inputs
from torchkiln.errors import InputError
from torchkiln.program import CompiledMethod
from torchkiln.specs import Dim

# An upper bound past this many elements of inputs and results is approached rather than reached.
_MAX_ELEMENTS = 2**24
_SEARCH_STEPS = 64
_DRAWS = 4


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
    typical = random_inputs.typical_sizes(method)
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
        arrays = [random_inputs.varied(array, generator) for array in first]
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
        yield label, random_inputs.made_up_inputs(method, sizes, generator)


def copy_of(module: Any, *others: Any) -> Any:
    """Deep copies of all. `weight_norm` and pruning leave computed tensors on a module, which `deepcopy` refuses."""
    held = (value for part in module.modules() for value in vars(part).values())
    computed = {id(value): value.detach().clone() for value in held if getattr(value, "grad_fn", None) is not None}
    return copy.deepcopy((module, *others), computed)
