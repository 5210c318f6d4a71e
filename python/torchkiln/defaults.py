"""Inputs that a call may leave out, as a Hugging Face model's callers do with its masks."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln import _metadata
from torchkiln._arrays import Array, numpy_dtype, view_of
from torchkiln.errors import InputError
from torchkiln.specs import TensorSpec

_KEY = "input defaults"
IGNORED = -100  # the label that PyTorch's losses leave out


@dataclasses.dataclass(frozen=True)
class Default:
    """One value throughout, with the sizes of some axes of another input.

    With `first`, it is a decoder's input instead: that token, then the labels `like`, with `value` for the ignored.
    """

    value: int
    like: str
    axes: Sequence[int]
    first: int | None = None

    def beside(self, other: Any, dtype: str) -> Array:
        shape = getattr(other, "shape", ())
        if len(shape) <= max(self.axes, default=-1):
            raise InputError(f"'{self.like}' must be a tensor with {max(self.axes) + 1} dimensions.")
        if self.first is not None:
            labels = view_of(other, f"'{self.like}'")
            shifted = np.insert(labels, 0, self.first, axis=-1)[..., :-1]
            return np.where(shifted == IGNORED, self.value, shifted).astype(numpy_dtype(dtype))
        return np.full([shape[axis] for axis in self.axes], self.value, numpy_dtype(dtype))


def filled_in(
    given: Mapping[str, Array], defaults: Mapping[str, Default], inputs: Sequence[TensorSpec]
) -> dict[str, Array]:
    """With each input that was left out, and whose default can be told from the others."""
    known = [(spec, defaults[spec.name]) for spec in inputs if spec.name in defaults and spec.name not in given]
    made = {
        spec.name: default.beside(given[default.like], spec.dtype) for spec, default in known if default.like in given
    }
    return made | dict(given)


def as_metadata(defaults: Mapping[str, Default]) -> dict[str, str]:
    described = {name: dataclasses.asdict(default) for name, default in defaults.items()}
    return {_KEY: json.dumps(described)} if described else {}


def from_metadata(metadata: Mapping[str, str]) -> dict[str, Default]:
    defaults: dict[str, Default] = _metadata.read(metadata, _KEY, Mapping[str, Default]) or {}
    for name, default in defaults.items():
        is_usual = (default.value in (0, 1) or default.first is not None) and all(axis >= 0 for axis in default.axes)
        has_each_axis_once = len(set(default.axes)) == len(default.axes)
        _metadata.require(is_usual and has_each_axis_once, _KEY, f"the value or axes of {name!r:.60} are out of range")
    return defaults
