"""Inputs made up from a seed, at sizes that a method accepts."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from torchkiln._arrays import Array, numpy_dtype
from torchkiln.errors import InputError
from torchkiln.signature import Signature
from torchkiln.specs import Dim, TensorSpec

_MAX_MADE_UP_ELEMENTS = 2**31
_SEARCH_STEPS = 256


class SizedMethod(Protocol):
    """As a `CompiledMethod` is."""

    signature: Signature
    inputs: tuple[TensorSpec, ...]

    def input_shapes(self, sizes: Sequence[int]) -> list[list[int]] | None: ...


def made_up(dtype: str, shape: Sequence[int], generator: np.random.Generator) -> Array:
    """Whole numbers are 0 or 1, which suit an index, a label and a mask alike."""
    if np.prod(shape, dtype=float) > _MAX_MADE_UP_ELEMENTS:
        raise InputError(f"An input of {list(shape)} is too large to make up.")
    if "float" in dtype:
        return np.asarray(generator.standard_normal(tuple(shape), np.float32)).astype(numpy_dtype(dtype))
    return np.asarray(generator.integers(0, 2, tuple(shape))).astype(dtype)


def varied(example: Array, generator: np.random.Generator) -> Array:
    """Other values. Whole numbers stay within the example's range, widened to 0 and 1, and distinct if they were."""
    if example.dtype.kind == "f" or example.dtype == bool or not example.size:
        return made_up(example.dtype.name, example.shape, generator)
    low, high = min(int(example.min()), 0), max(int(example.max()), 1)
    if np.unique(example).size == example.size and high - low < 2**62:
        drawn = low + generator.choice(high - low + 1, example.size, replace=False)
    else:
        drawn = generator.integers(low, high, example.size, endpoint=True)
    return drawn.astype(example.dtype).reshape(example.shape)


def typical_size(dim: Dim, axis: int) -> int:
    wanted = 2 if axis == 0 else 32
    return max(dim.min, wanted if dim.max is None else min(wanted, dim.max))


def typical_sizes(method: SizedMethod) -> list[int]:
    """Values of the method's dynamic sizes that it accepts."""
    leading = {spec.shape[0] for spec in method.inputs if spec.shape}
    start = [typical_size(dim, 0 if dim in leading else 1) for dim in method.signature.sizes]
    # The other sizes grow first, with the batch left small.
    for held in (leading, set()):
        for step in (*range(_SEARCH_STEPS), *(_SEARCH_STEPS << doublings for doublings in range(8))):
            sizes = [
                size if dim in held else min(size + step, dim.max or size + step)
                for size, dim in zip(start, method.signature.sizes, strict=True)
            ]
            if method.input_shapes(sizes) is not None:
                return sizes
    raise InputError("Kiln found no sizes that the model accepts. Give its inputs with --input.")


def made_up_inputs(method: SizedMethod, sizes: Sequence[int], generator: np.random.Generator) -> list[Array]:
    shapes = method.input_shapes(sizes) or []
    return [made_up(spec.dtype, shape, generator) for spec, shape in zip(method.inputs, shapes, strict=True)]
