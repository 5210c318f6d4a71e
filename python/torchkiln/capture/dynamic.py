"""The user's `dynamic_shapes`: its "auto" form, and the names that `torch.export` forgets."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from torchkiln._torch_internals import pytree
from torchkiln.errors import InputError

Call = tuple[tuple[Any, ...], dict[str, Any]]
# A tensor among the arguments, one of its axes, and the `Dim` or hint that makes it dynamic.
DynamicAxis = tuple[Any, int, Any]


def suggested_dim(name: str, most: int | None = None) -> Any:
    """A size that Kiln makes dynamic unasked, and will narrow if the model needs it. Its minimum of 2 admits 1."""
    dim = torch.export.Dim(name, min=2, max=most)
    dim.kiln_suggestion = name
    return dim


def suggested_hint(name: str, least: int | None = 2, most: int | None = None) -> Any:
    """The same, but with the model's own conditions on it, and tied to other sizes only as the model ties it."""
    hint = torch.export.Dim.AUTO(min=least, max=most)
    hint.kiln_suggestion = name
    return hint


def name_of(dim: Any) -> str | None:
    name: str | None = getattr(getattr(dim, "root", dim), "__name__", getattr(dim, "kiln_suggestion", None))
    return name


def narrower_forms(shapes: Any) -> Iterator[Any]:
    """What to try when suggested sizes fail: all as hints, and then with only the batch dynamic."""
    suggested = [dim for dim in pytree.tree_leaves(shapes) if hasattr(dim, "kiln_suggestion")]

    def as_hint(dim: Any) -> Any:
        if not (isinstance(dim, torch.export.Dim) and hasattr(dim, "kiln_suggestion")):
            return dim
        return suggested_hint(dim.kiln_suggestion, dim.min, dim.max if isinstance(dim.max, int) else None)

    def batch_only(dim: Any) -> Any:
        return as_hint(dim) if getattr(dim, "kiln_suggestion", "batch") == "batch" else None

    if any(isinstance(dim, torch.export.Dim) for dim in suggested):
        yield pytree.tree_map(as_hint, shapes)
    if {dim.kiln_suggestion for dim in suggested} > {"batch"}:
        yield pytree.tree_map(batch_only, shapes)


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
    chosen = {(id(tensor), axis): name for tensor, axis, dim in axes if (name := name_of(dim))}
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
