"""The user's `dynamic_shapes`: its "auto" form, and the names that `torch.export` forgets."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torchkiln.errors import InputError

Call = tuple[tuple[Any, ...], dict[str, Any]]
# A tensor among the arguments, one of its axes, and the `Dim` or hint that makes it dynamic.
DynamicAxis = tuple[Any, int, Any]


def tensors_of(call: Call) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]


def automatic(model: Any, call: Call, axes_of: Callable[[Any], Iterable[int]]) -> Any:
    """Lets these axes of each tensor vary, as far as the model allows."""
    collection = torch.export.ShapesCollection()
    for tensor in tensors_of(call):
        collection[tensor] = dict.fromkeys(axes_of(tensor), torch.export.Dim.AUTO)
    return collection.dynamic_shapes(model, *call)


def resolve(shapes: Any, model: Any, given: Call, copied: Call) -> Any:
    """The form of `shapes` that mirrors the arguments. A collection knows the given tensors, not their copies."""
    if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        return shapes.dynamic_shapes(model, *given)
    if not isinstance(shapes, str):
        return shapes
    if shapes != "auto":
        raise InputError(f"dynamic_shapes is '{shapes}', but the only string it takes is 'auto'.")
    return automatic(model, copied, lambda tensor: range(tensor.dim()))


def _axes_under(value: Any, spec: Any) -> Iterator[DynamicAxis]:
    if isinstance(value, torch.Tensor) and isinstance(spec, Mapping | tuple | list):
        for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            if dim is not None and not isinstance(dim, int) and dim != torch.export.Dim.STATIC:
                yield value, axis, dim
    elif isinstance(value, Mapping) and isinstance(spec, Mapping):
        for key, item in value.items():
            yield from _axes_under(item, spec.get(key))
    elif isinstance(value, tuple | list | Mapping) and isinstance(spec, tuple | list):
        for item, item_spec in zip(value.values() if isinstance(value, Mapping) else value, spec, strict=False):
            yield from _axes_under(item, item_spec)


def dynamic_axes(shapes: Any, model: Any, call: Call) -> list[DynamicAxis]:
    if shapes is None:
        return []
    arguments = inspect.signature(model.forward).bind(*call[0], **call[1]).arguments
    return list(_axes_under({**call[1], **arguments} if isinstance(shapes, Mapping) else arguments, shapes))


def traced_inputs(program: Any) -> list[Any]:
    """The graph's nodes for the tensors among the arguments."""
    names = {name for name in program.graph_signature.user_inputs if isinstance(name, str)}
    nodes = program.graph.find_nodes(op="placeholder")
    return [node for node in nodes if node.name in names and isinstance(node.meta.get("val"), torch.Tensor)]


def symbol_names(program: Any, call: Call, axes: list[DynamicAxis]) -> dict[str, str]:
    """A size has the name of its `Dim`, or else of the first input and axis that show it."""
    chosen = {
        (id(t), axis): getattr(dim, "root", dim).__name__ for t, axis, dim in axes if isinstance(dim, torch.export.Dim)
    }
    defaults: dict[str, str] = {}
    names: dict[str, str] = {}
    for node, tensor in zip(traced_inputs(program), tensors_of(call), strict=False):
        for axis, size in enumerate(node.meta["val"].shape):
            symbols = size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ()
            for symbol in map(str, symbols if len(symbols) == 1 else ()):
                defaults.setdefault(symbol, f"{node.name}_{axis}")
                if (id(tensor), axis) in chosen:
                    names.setdefault(symbol, chosen[id(tensor), axis])
    return defaults | names
