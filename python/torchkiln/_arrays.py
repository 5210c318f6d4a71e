"""Between the user's tensors and the NumPy arrays that the extension takes. There, uint16 stands for bfloat16."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchkiln.errors import InputError

Array = NDArray[Any]

_PLAIN_DTYPES = frozenset(
    np.dtype(name) for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Of the arrays that a NumPy caller gives for this dtype."""
    return np.dtype("float32" if name == "bfloat16" else name)


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _from_torch(tensor: Any, name: str) -> Array:
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise InputError(f"{name} is on '{tensor.device}', but Kiln's engine runs on the CPU. Move it with .cpu().")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InputError(f"{name} must be a dense tensor, but is {'nested' if tensor.is_nested else tensor.layout}.")
    plain = tensor.detach().resolve_neg()
    try:
        array: Array = (plain.view(torch.uint16) if plain.dtype is torch.bfloat16 else plain).numpy()
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{name} is a kind of tensor that Kiln cannot read: {error}") from None
    if array.dtype not in _PLAIN_DTYPES and plain.dtype is not torch.bfloat16:
        raise InputError(f"{name} is {tensor.dtype}, a dtype that Kiln lacks.")
    return array


def view_of(value: Any, name: str) -> Array:
    """An array over the value's own memory, with its strides."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.newbyteorder("=") not in _PLAIN_DTYPES:
            raise InputError(f"{name} is {array.dtype}, a dtype that Kiln lacks.")
        return array
    if not is_torch_tensor(value):
        raise InputError(f"{name} must be a PyTorch tensor or a NumPy array, but is a {type(value).__name__}.")
    try:
        array = value.numpy()
    except (TypeError, RuntimeError):
        return _from_torch(value, name)
    return array if array.dtype in _PLAIN_DTYPES else _from_torch(value, name)


def dense(array: Array) -> Array:
    """The array itself if the engine can read it where it lies, else a copy."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")


def as_bfloat16(array: Array) -> Array:
    """Rounds float32 to the nearest bfloat16, for callers who have only NumPy."""
    bits = np.asarray(array, np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(array), 0x7FC0, rounded).astype(np.uint16)


def to_numpy(array: Array) -> Array:
    """A result for a NumPy caller, who gets bfloat16 as float32."""
    return np.asarray(array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype is torch.uint16 else tensor


def to_default(array: Array) -> Any:
    """For a result with no input to take after: a PyTorch tensor if PyTorch is loaded, else a NumPy array."""
    return to_torch(array) if sys.modules.get("torch") else to_numpy(array)


def converter_for(inputs: Sequence[Any]) -> Callable[[Array], Any]:
    """Results are of the same kind as the inputs."""
    if not inputs:
        return to_default
    return to_torch if any(map(is_torch_tensor, inputs)) else to_numpy


def named_results(arrays: dict[str, Array]) -> dict[str, Any]:
    return {name: to_default(array) for name, array in arrays.items()}
