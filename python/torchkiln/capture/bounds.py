"""Upper bounds on the sizes that Kiln made dynamic unasked, for a runtime that plans its memory for the largest."""

import dataclasses
from typing import Any

import torch

from torchkiln._torch_internals import pytree
from torchkiln.capture.dynamic import dynamic_axes, suggested_dim, suggested_hint
from torchkiln.capture.tracing import example_call
from torchkiln.capture.wrappers import OtherModule
from torchkiln.example import Method

_TOKENS = 512
# An example waveform is a second long.
_SECONDS = 30


def _bound(tensor: Any, axis: int, rows: int) -> int:
    size: int = tensor.shape[axis]
    if axis == 0:
        return max(rows, size)
    if not tensor.is_floating_point():
        return max(_TOKENS, size)
    return _SECONDS * size if tensor.dim() == 2 else max(2 * size, _TOKENS)


def bounded(module: Any, example: Method, rows: int) -> Method:
    """The sizes that the user chose stay as they are."""
    if example.dynamic_shapes is None or isinstance(example.dynamic_shapes, str):
        return example
    module = example.module if isinstance(example, OtherModule) else module
    narrower: dict[int, Any] = {}
    for tensor, axis, dim in dynamic_axes(example.dynamic_shapes, module, example_call(example)):
        if name := getattr(dim, "kiln_suggestion", None):
            most = _bound(tensor, axis, rows)
            most = min(most, dim.max) if isinstance(dim.max, int) else most
            is_named = isinstance(dim, torch.export.Dim)
            narrower.setdefault(id(dim), suggested_dim(name, most) if is_named else suggested_hint(name, dim.min, most))
    shapes = pytree.tree_map(lambda dim: narrower.get(id(dim), dim), example.dynamic_shapes)
    return dataclasses.replace(example, dynamic_shapes=shapes) if narrower else example
