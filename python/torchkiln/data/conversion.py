"""An array from a file, as the input that it is for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln._arrays import Array, numpy_dtype
from torchkiln.errors import InputError
from torchkiln.specs import TensorSpec


def _check_picture(array: Array, name: str, dtype: str, shape: Sequence[Any]) -> None:
    if len(shape) != 4 or shape[1] not in (1, 3) or "float" not in dtype or array.ndim not in (3, 4):
        return
    if array.shape[-1] == shape[1] != array.shape[-3]:
        raise InputError(
            f"'{name}' is {list(array.shape)}, which looks like height, width, channels (HWC), but the model takes "
            "batch, channels, height, width (NCHW). Give the picture's own file, or move the channels and normalise."
        )
    if array.dtype == np.uint8 and array.max(initial=0) > 1:
        raise InputError(
            f"'{name}' holds bytes, as a picture does before it is normalised, but the model takes {dtype}. "
            "Give the picture's own file, or an array of floats."
        )


def converted(array: Array, name: str, dtype: str, shape: Sequence[Any]) -> Array:
    """Floats may be rounded. Whatever else would change a number is refused."""
    _check_picture(array, name, dtype, shape)
    wanted = numpy_dtype(dtype)
    if array.dtype == wanted or array.dtype.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        result = array.astype(wanted)
        if array.dtype.kind == wanted.kind == "f":
            lost = np.isfinite(array) != np.isfinite(result)
            if not result.any():
                lost = array != 0
        else:
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    if lost.any():
        raise InputError(
            f"'{name}' is {array.dtype}, but the model takes {dtype}, which cannot hold its value {array[lost][0]}."
        )
    return result


def converted_for(given: Mapping[str, Array], inputs: Sequence[TensorSpec]) -> dict[str, Array]:
    known = (spec for spec in inputs if spec.name in given)
    return dict(given) | {spec.name: converted(given[spec.name], spec.name, spec.dtype, spec.shape) for spec in known}
