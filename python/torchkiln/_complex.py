"""Complex weights, which a graph holds as pairs of reals along one more axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln import _arrays, _metadata
from torchkiln.structure import as_complex


def restored(values: Mapping[str, Any], metadata: Mapping[str, str]) -> dict[str, Any]:
    names = _metadata.read(metadata, "kiln:complex", Sequence[str]) or ()
    return {name: as_complex(value) if name in names else value for name, value in values.items()}


def real_array(value: Any, name: str) -> _arrays.Array:
    """A dense array, of pairs if the value is complex."""
    if _arrays.is_torch_tensor(value) and value.is_complex():
        value = np.stack([_arrays.view_of(part, name) for part in (value.real, value.imag)], -1)
    elif isinstance(value, np.ndarray | np.generic) and np.iscomplexobj(value):
        value = np.stack([value.real, value.imag], -1)
    return _arrays.dense(_arrays.view_of(value, name))
