"""One graph for a batch of one and for larger ones, where PyTorch's own stride checks would tell them apart.

Tracing can be told to assume that a batch is not one, but would then miss a model that really does treat it
differently. So such a graph is accepted only if a trace at a batch of exactly one has the same steps.
"""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torchkiln.capture.dynamic import Call, DynamicAxis, tensors_of, traced_inputs

_BATCH = r"L\[\S+\.size\(\)\[0\]"
_SINGLES_OUT_ONE = re.compile(rf"{_BATCH} [=!]= 1\b|\b1 [=!]= {_BATCH}")

# Takes the arguments and whether to keep the dynamic sizes.
Export = Callable[[Call, bool], Any]


def is_singled_out(outcome: Any, call: Call, axes: list[DynamicAxis]) -> bool:
    """`outcome` is an exported program, or the error that came instead."""
    if isinstance(outcome, Exception):
        return bool(_SINGLES_OUT_ONE.search(str(outcome)))
    batched = {id(tensor) for tensor, axis, _ in axes if axis == 0 and len(tensor) == 1}
    pairs = zip(traced_inputs(outcome), tensors_of(call), strict=False)
    became_fixed = any(id(tensor) in batched and isinstance(node.meta["val"].shape[0], int) for node, tensor in pairs)
    return became_fixed or any(map(_SINGLES_OUT_ONE.search, outcome._guards_code))


def _changes_nothing(node: Any) -> bool:
    """Whether tracing records such a step depends on the sizes, though the result does not."""
    aten = torch.ops.aten
    is_whole_slice = node.target == aten.slice.Tensor and node.args[2:] in ((), (0, sys.maxsize))
    return is_whole_slice or node.target in (aten.contiguous.default, aten.alias.default)


def _steps(program: Any) -> list[Any]:
    graphs = (module.graph for module in program.graph_module.modules() if hasattr(module, "graph"))
    return [
        node
        for graph in graphs
        for node in graph.nodes
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor) and not _changes_nothing(node)
    ]


def _through_copies(value: Any) -> Any:
    while isinstance(value, torch.fx.Node) and _changes_nothing(value):
        value = value.args[0]
    return value


def _have_same_steps(general: Any, single: Any) -> bool:
    ours, theirs = _steps(general), _steps(single)
    counterpart = dict(zip(ours, theirs, strict=False))

    def agree(mine: Any, other: Any) -> bool:
        mine, other = _through_copies(mine), _through_copies(other)
        if not isinstance(mine, torch.fx.Node):
            return bool(mine == other)
        if mine.op == "placeholder":
            return bool(mine.name == getattr(other, "name", None))
        return counterpart.get(mine, other) is other  # a size is a node in one and a number in the other

    def same_step(mine: Any, other: Any) -> bool:
        left, right = (pytree.tree_leaves((node.args, node.kwargs)) for node in (mine, other))
        same_kind = mine.target == other.target and mine.meta["val"].dim() == other.meta["val"].dim()
        return same_kind and len(left) == len(right) and all(map(agree, left, right))

    results = [pytree.tree_leaves(program.graph.output_node().args) for program in (general, single)]
    same_results = len(results[0]) == len(results[1]) and all(map(agree, *results))
    return len(ours) == len(theirs) and same_results and all(map(same_step, ours, theirs))


def export_for_every_batch(export: Export, call: Call, axes: list[DynamicAxis]) -> Any:
    """None if the model does treat a batch of one differently."""
    batched = {id(tensor): len(tensor) for tensor, axis, _ in axes if axis == 0}
    if len(set(batched.values())) != 1:
        return None

    def resized(batch: int) -> Any:
        return pytree.tree_map(lambda leaf: leaf[[0] * batch] if id(leaf) in batched else leaf, call)

    try:
        general, single = export(resized(max(2, *batched.values())), True), export(resized(1), False)
    except Exception:  # whatever the model raises: the first attempt's outcome stands
        return None
    return general if _have_same_steps(general, single) else None
