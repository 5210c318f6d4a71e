"""The example call for a named model, once --shape and --input have had their say."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchkiln._arrays import Array, dense
from torchkiln.capture.dynamic import name_of
from torchkiln.capture.tracing import example_call, positional_parameters
from torchkiln.capture.wrappers import MethodOf
from torchkiln.data import conversion
from torchkiln.data.random_inputs import made_up, typical_size
from torchkiln.errors import InputError
from torchkiln.example import Method
from torchkiln.models.named import NamedModel
from torchkiln.specs import Dim, ShapeOption, TensorSpec


def parameters_of(named: NamedModel, method: str) -> list[str]:
    return positional_parameters(named.module if method == "forward" else MethodOf(named.module, method))


def _dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.") if isinstance(tensor, torch.Tensor) else "float32"


def _own_values(named: NamedModel, method: str) -> dict[str, Any]:
    args, kwargs = example_call(named.example or Method())
    return dict(zip(parameters_of(named, method), args, strict=False)) | kwargs


def inputs_to_prepare(named: NamedModel, method: str) -> list[TensorSpec]:
    """Without shapes, since the model is yet to be compiled for what is given. A decoder keeps its example."""
    values = _own_values(named, "forward")
    names = values if method == "forward" and values else parameters_of(named, method)
    return [TensorSpec(name, _dtype_of(values.get(name)), ()) for name in names if name != "decoder_input_ids"]


def _shaped(option: ShapeOption, present: Any) -> torch.Tensor:
    old_shape = tuple(present.shape) if isinstance(present, torch.Tensor) else ()
    dtype = option.dtype or _dtype_of(present)
    shape = []
    for axis, size in enumerate(option.sizes):
        if isinstance(size, Dim):
            fits = len(old_shape) == len(option.sizes) and size.min <= old_shape[axis] <= (size.max or old_shape[axis])
            shape.append(old_shape[axis] if fits else typical_size(size, axis))
        else:
            shape.append(size)
    return torch.from_numpy(made_up(dtype, shape, np.random.default_rng(0))).to(getattr(torch, dtype))


def _resize_companions(
    named: NamedModel, values: dict[str, Any], dynamic: dict[str, dict[int, Any]], changed: set[str]
) -> None:
    """A mask follows the input that it goes with, wherever the model's own example gives the two one size."""
    own = named.example.dynamic_shapes if named.example else None
    if not isinstance(own, Mapping):
        return
    sizes = {name: axes for name, axes in own.items() if isinstance(axes, Mapping)}
    leaders = {
        name_of(dim): (name, axis)
        for name in sorted(changed & sizes.keys())
        for axis, dim in sizes[name].items()
        if name_of(dim) and axis < values[name].dim()
    }
    for name in sizes.keys() - changed:
        for axis, dim in sizes[name].items():
            if name_of(dim) not in leaders:
                continue
            leader, place = leaders[name_of(dim)]
            positions = torch.arange(values[leader].shape[place]) % values[name].shape[axis]
            values[name] = values[name].index_select(axis, positions)
            if place in dynamic.get(leader, ()):
                dynamic.setdefault(name, {})[axis] = dynamic[leader][place]


def example_for(named: NamedModel, method: str, shapes: Sequence[ShapeOption], given: Mapping[str, Array]) -> Method:
    if not shapes and not given:
        return named.require_example()
    parameters = parameters_of(named, method)
    values = _own_values(named, method)
    dims: dict[str, Any] = {}
    shaped: set[str] = set()
    dynamic: dict[str, dict[int, Any]] = {}
    for position, option in enumerate(shapes):
        name = option.name or (parameters[position] if position < len(parameters) else f"#{position + 1}")
        if name not in parameters and name not in values:
            raise InputError(f"--shape names '{name}', but {method}() takes: {', '.join(parameters)}.")
        values[name] = _shaped(option, values.get(name))
        shaped.add(name)
        for axis, size in enumerate(option.sizes):
            if isinstance(size, Dim):
                dim = dims.setdefault(size.name, torch.export.Dim(size.name, min=size.min, max=size.max))
                dynamic.setdefault(name, {})[axis] = dim
    for name, array in given.items():
        if name not in parameters and name not in values:
            raise InputError(f"--input names '{name}', but {method}() takes: {', '.join(parameters)}.")
        present = values.get(name)
        if present is None and array.dtype == np.float64:  # it follows the weights
            present = next((weight.new_empty(0) for weight in named.module.parameters()), None)
        if isinstance(present, torch.Tensor):
            array = conversion.converted(array, name, _dtype_of(present), present.shape)
        tensor = torch.from_numpy(dense(array).copy())
        values[name] = tensor.bfloat16() if _dtype_of(present) == "bfloat16" else tensor
    _resize_companions(named, values, dynamic, shaped | set(given))
    collection = torch.export.ShapesCollection()
    for name, axes in dynamic.items():
        collection[values[name]] = axes
    leading: list[Any] = []
    while len(leading) < len(parameters) and parameters[len(leading)] in values:
        leading.append(values.pop(parameters[len(leading)]))
    return Method(tuple(leading), values, collection if dynamic else None)
