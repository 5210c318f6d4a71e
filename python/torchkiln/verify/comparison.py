"""How far apart two results are."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from torchkiln._torch_internals import pytree
from torchkiln.structure import Output

# Of the largest expected magnitude: well beyond rounding, for a model that does not amplify it.
TOLERANCE = 1e-3
_NARROW_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}


def leaves_of(value: Any) -> Iterator[Any]:
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Output):
            yield from leaves_of(leaf.values())
        else:
            yield leaf


def _as_numbers(value: Any) -> torch.Tensor:
    tensor = value.detach() if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=_dtype_of(value))
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _dtype_of(number: Any) -> torch.dtype:
    return torch.float64 if isinstance(number, float) else torch.int64


def relative_error(got: Any, expected: Any) -> float:
    """The largest difference over the largest expected magnitude. Integers must be equal.

    Where PyTorch has overflowed or made a NaN anything goes, since a program may order its arithmetic otherwise.
    """
    if not all(isinstance(value, torch.Tensor | int | float) for value in (got, expected)):
        return 0.0 if type(got) is type(expected) and got == expected else math.inf
    ours, theirs = _as_numbers(got), _as_numbers(expected)
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return math.inf
    if torch.equal(ours, theirs):
        return 0.0
    if not theirs.is_floating_point():
        return math.inf
    wide = torch.promote_types(theirs.dtype, torch.float32)
    theirs, finite = theirs.to(wide), theirs.isfinite()
    difference = float((ours.to(wide) - theirs).where(finite, 0).nan_to_num_(math.inf, math.inf).abs_().max())
    scale = float(theirs.where(finite, 0).abs_().max())
    return 0.0 if difference < torch.finfo(torch.float32).tiny else difference / (scale or 1)


def tolerance_of(expected: Any) -> float:
    return _NARROW_TOLERANCES.get(expected.dtype, TOLERANCE) if isinstance(expected, torch.Tensor) else TOLERANCE
