"""How far apart two calls' results are, as NumPy arrays."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchkiln import _arrays
from torchkiln._arrays import Array
from torchkiln.program import CompiledMethod
from torchkiln.structure import Output

# Of the largest expected magnitude.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
_TOLERANCE = 1e-4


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


def rms_error(got: Sequence[Array], expected: Sequence[Array]) -> float:
    """As `largest_error` in root mean squares. Of integers, which rounding may change, it is the share that differ."""

    def error_of(ours: Array, theirs: Array) -> float:
        if theirs.dtype.kind != "f" and ours.shape == theirs.shape:
            return float(np.count_nonzero(ours != theirs) / (theirs.size or 1))
        if not math.isfinite(relative_error(ours, theirs)):
            return math.inf
        finite = np.isfinite(theirs)
        wanted = theirs[finite].astype(np.float64)
        return float(np.linalg.norm(ours[finite] - wanted) / (np.linalg.norm(wanted) or 1))

    return max(map(error_of, got, expected), default=0.0) if len(got) == len(expected) else math.inf


def tolerance_of(method: CompiledMethod) -> float:
    return max((_TOLERANCES.get(spec.dtype, _TOLERANCE) for spec in method.inputs + method.outputs), default=_TOLERANCE)
