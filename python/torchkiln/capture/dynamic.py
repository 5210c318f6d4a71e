"""The user's `dynamic_shapes`: its "auto" form, and the names that `torch.export` forgets."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torchkiln.errors import InputError

Call = tuple[tuple[Any, ...], dict[str, Any]]


def resolve(shapes: Any, model: torch.nn.Module, given: Call, copied: Call) -> Any:
    """The form of `shapes` that mirrors the arguments. A collection knows the given tensors, not their copies."""
    if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        return shapes.dynamic_shapes(model, *given)
    if not isinstance(shapes, str):
        return shapes
    if shapes != "auto":
        raise InputError(f"dynamic_shapes is '{shapes}', but the only string it takes is 'auto'.")
    collection = torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves(copied):
        if isinstance(leaf, torch.Tensor):
            collection[leaf] = dict.fromkeys(range(leaf.dim()), torch.export.Dim.AUTO)
    return collection.dynamic_shapes(model, *copied)


def _named_axes(value: Any, spec: Any) -> Iterator[tuple[torch.Tensor, int, str]]:
    if isinstance(value, torch.Tensor) and spec:
        for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            if isinstance(dim, torch.export.Dim):
                yield value, axis, getattr(dim, "root", dim).__name__
    elif isinstance(value, Mapping) and isinstance(spec, Mapping):
        for key, item in value.items():
            yield from _named_axes(item, spec.get(key))
    elif isinstance(value, tuple | list | Mapping) and isinstance(spec, tuple | list):
        for item, item_spec in zip(value.values() if isinstance(value, Mapping) else value, spec, strict=False):
            yield from _named_axes(item, item_spec)


def symbol_names(
    program: torch.export.ExportedProgram,
    shapes: Any,
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> dict[str, str]:
    """A size has the name of its `Dim`, or else of the first input and axis that show it."""
    if shapes is None:
        return {}
    arguments = inspect.signature(model.forward).bind(*args, **kwargs).arguments
    chosen = {
        (id(tensor), axis): name
        for tensor, axis, name in _named_axes(
            {**kwargs, **arguments} if isinstance(shapes, Mapping) else arguments, shapes
        )
    }
    user_inputs = set(program.graph_signature.user_inputs)
    traced = [
        node
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in user_inputs and isinstance(node.meta.get("val"), torch.Tensor)
    ]
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    defaults: dict[str, str] = {}
    names: dict[str, str] = {}
    for node, tensor in zip(traced, tensors, strict=False):
        for axis, size in enumerate(node.meta["val"].shape):
            symbols = size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ()
            for symbol in map(str, symbols if len(symbols) == 1 else ()):
                defaults.setdefault(symbol, f"{node.name}_{axis}")
                if (id(tensor), axis) in chosen:
                    names.setdefault(symbol, chosen[id(tensor), axis])
    return defaults | names
