"""One graph for a size of one and for larger ones, where PyTorch's stride checks or a shortcut would tell them apart.

Tracing can be told to assume that a size is not one, but would then miss a model that really does treat it
differently. So such a graph is accepted only if a trace at a size of exactly one has the same steps.
"""

import itertools
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import torch

from torchkiln._torch_internals import pytree
from torchkiln.capture.dynamic import Call, DynamicAxis, tensors_of, traced_inputs
from torchkiln.capture.snapshot import SYMBOLIC

_SIZE = r"L\[\S+\.size\(\)\[(\d+)\]"
# The first form compares two strides, as in `64*size != 64`.
_EXCLUDES_ONE = re.compile(rf"\b(\d+)\*{_SIZE}\)? != \1\b|{_SIZE} (?:!= 1|> 1|>= 2)\b|\b(?:1 !=|1 <|2 <=) {_SIZE}")
_NEEDS_ONE = re.compile(rf"{_SIZE} (?:== 1|<= 1|< 2)\b|\b(?:1 ==|1 >=|2 >) {_SIZE}")
# Each set of them costs a trace.
_MOST_AXES = 2

# Takes the arguments and whether to keep the dynamic sizes.
Export = Callable[[Call, bool], Any]


def _axes_matching(pattern: re.Pattern[str], texts: list[str]) -> set[int]:
    return {int(match[match.lastindex or 0]) for text in texts for match in pattern.finditer(text)}


def _singled_out(outcome: Any, call: Call, axes: list[DynamicAxis]) -> list[int]:
    texts = [str(outcome)] if isinstance(outcome, Exception) else outcome._guards_code
    # A hint on any axis but the batch is content to stay at one.
    wanted = {axis for _, axis, dim in axes if axis == 0 or isinstance(dim, torch.export.Dim)}
    found = _axes_matching(_EXCLUDES_ONE, texts) | (_axes_matching(_NEEDS_ONE, texts) & wanted)
    if isinstance(outcome, Exception):
        if "specialized it to be a constant (1)" in texts[0]:
            found |= {axis for tensor, axis, _ in axes if tensor.shape[axis] == 1} & wanted
    else:
        batched = {id(tensor) for tensor, axis, _ in axes if axis == 0 and len(tensor) == 1}
        pairs = zip(traced_inputs(outcome), tensors_of(call), strict=False)
        if any(id(tensor) in batched and isinstance(node.meta["val"].shape[0], int) for node, tensor in pairs):
            found.add(0)
    return sorted(found & {axis for _, axis, _ in axes})[:_MOST_AXES]


def _symbol_values(general: Any, single: Any) -> dict[Any, int]:
    """What the general graph's sizes are on the call that the other was traced with."""
    return {
        size.node.expr: value
        for mine, other in zip(traced_inputs(general), traced_inputs(single), strict=False)
        for size, value in zip(mine.meta["val"].shape, other.meta["val"].shape, strict=True)
        if isinstance(size, torch.SymInt)
    }


def _changes_nothing(node: Any, values: dict[Any, int]) -> bool:
    """Whether tracing records such a step depends on the sizes, though the result does not."""
    aten = torch.ops.aten
    if node.target != aten.slice.Tensor:
        return node.target in (aten.contiguous.default, aten.alias.default)
    before, after = (
        [size.node.expr.xreplace(values) if isinstance(size, torch.SymInt) else size for size in x.meta["val"].shape]
        for x in (node.args[0], node)
    )
    return before == after


def _steps(program: Any, values: dict[Any, int]) -> list[Any]:
    graphs = (module.graph for module in program.graph_module.modules() if hasattr(module, "graph"))
    calls = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
    return [n for n in calls if isinstance(n.meta.get("val"), torch.Tensor) and not _changes_nothing(n, values)]


def _through_copies(value: Any, values: dict[Any, int]) -> Any:
    while isinstance(value, torch.fx.Node) and _changes_nothing(value, values):
        value = value.args[0]
    return value


def _arguments(node: Any) -> list[Any]:
    """Indexing leaves a slice's missing bounds as None if another is symbolic, and otherwise fills them in."""
    if node.target != torch.ops.aten.slice.Tensor:
        return list(pytree.tree_leaves((node.args, node.kwargs)))
    given = itertools.zip_longest(node.args, (None, 0, 0, torch.iinfo(torch.int64).max, 1))
    return [*(default if value is None else value for value, default in given), *node.kwargs.values()]


def have_same_steps(general: Any, single: Any) -> bool:
    values = _symbol_values(general, single)
    ours, theirs = _steps(general, values), _steps(single, {})
    counterpart = dict(zip(ours, theirs, strict=False))

    def agree(mine: Any, other: Any) -> bool:
        mine, other = _through_copies(mine, values), _through_copies(other, {})
        if not isinstance(mine, torch.fx.Node):
            return bool(mine == other)
        if isinstance(number := mine.meta.get("val"), SYMBOLIC) and not isinstance(other, torch.fx.Node):
            value = number.node.expr.xreplace(values)
            return bool(value) == other if isinstance(number, torch.SymBool) else math.isclose(value, other)
        if mine.op == "placeholder":
            return bool(mine.name == getattr(other, "name", None))
        return counterpart.get(mine, other) is other

    def same_step(mine: Any, other: Any) -> bool:
        left, right = _arguments(mine), _arguments(other)
        same_kind = mine.target == other.target and mine.meta["val"].dim() == other.meta["val"].dim()
        return same_kind and len(left) == len(right) and all(map(agree, left, right))

    results = [pytree.tree_leaves(program.graph.output_node().args) for program in (general, single)]
    same_results = len(results[0]) == len(results[1]) and all(map(agree, *results))
    return len(ours) == len(theirs) and same_results and all(map(same_step, ours, theirs))


def _resized(call: Call, axes: list[DynamicAxis], places: Collection[int], to_one: bool) -> Call:
    """The dynamic axes in these places, and those that share a `Dim` with them, become one or else at least two."""
    tied = [dim for _, axis, dim in axes if axis in places and isinstance(dim, torch.export.Dim)]

    def resize(leaf: Any) -> Any:
        for axis in [axis for tensor, axis, dim in axes if tensor is leaf and (axis in places or dim in tied)]:
            size = 1 if to_one else max(leaf.shape[axis], 2)
            leaf = leaf.index_select(axis, torch.arange(size) % leaf.shape[axis])
        return leaf

    resized: Call = pytree.tree_map(resize, call)
    return resized


def _admitting_one(export: Export, outcome: Any, call: Call, axes: list[DynamicAxis], places: list[int]) -> Any:
    def is_plain_exclusion(guard: str) -> bool:
        return bool(_EXCLUDES_ONE.fullmatch(guard)) and _axes_matching(_EXCLUDES_ONE, [guard]) <= set(places)

    # The first trace serves if all that is wrong with it is a guard that can be dropped.
    serves = not isinstance(outcome, Exception) and all(t.shape[axis] > 1 for t, axis, _ in axes if axis in places)
    serves = serves and all(map(is_plain_exclusion, filter(_EXCLUDES_ONE.search, outcome._guards_code)))
    subsets = (subset for count in range(len(places)) for subset in itertools.combinations(places, count + 1))
    try:
        general = outcome if serves else export(_resized(call, axes, places, to_one=False), True)
        if not all(
            have_same_steps(general, export(_resized(call, axes, ones, to_one=True), False)) for ones in subsets
        ):
            return None
    except Exception:  # whatever the model raises: the first attempt's outcome stands
        return None
    general._guards_code = [guard for guard in general._guards_code if not is_plain_exclusion(guard)]
    return general


def admitting_one(export: Export, outcome: Any, call: Call, axes: list[DynamicAxis]) -> Any:
    """`outcome` is an exported program or the error that came instead, and is given back if there is no better."""
    places = _singled_out(outcome, call, axes)
    general = _admitting_one(export, outcome, call, axes, places) if places else None
    if general is None and len(places) > 1 and places[0] == 0:
        general = _admitting_one(export, outcome, call, axes, [0])
    return general or outcome
