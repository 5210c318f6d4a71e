"""Finds sizes that send the model's own `if` on a dynamic size the other way, so that each side can be traced."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchkiln.capture import size_conditions
from torchkiln.capture.dynamic import Call, tensors_of, traced_inputs
from torchkiln.capture.size_conditions import Sizes, resized, symbols_in

# Each path costs a trace, and a run to verify it. Sizes that would take a further one are refused.
_MOST_PATHS = 8
_MOST_CANDIDATES = 2000
_LARGEST_SIZE, _MOST_GROWTH = 1024, 4

# Is given a call and its dynamic shapes. It gives None if the model cannot be captured so.
Export = Callable[[Call, Any], Any]


def _shapes(program: Any) -> list[Any]:
    return [size for node in traced_inputs(program) for size in node.meta["val"].shape]


def _holds(conditions: Sequence[Any], sizes: Sizes) -> bool:
    try:
        return all(condition.xreplace(sizes) for condition in conditions)
    except (TypeError, ArithmeticError, AssertionError):  # a symbol with no value, or a division by zero
        return False


class _Search:
    def __init__(self, program: Any) -> None:
        self._shapes = _shapes(program)
        self._shape_env = program.kiln_decisions[0].node.shape_env
        shown, known = symbols_in(self._shapes), size_conditions.example_sizes(self._shape_env)
        self._example = {symbol: size for symbol, size in known.items() if symbol in shown}
        self._guards = [guard.expr for guard in self._shape_env.guards if guard.expr.free_symbols <= shown]

    def conditions_of(self, program: Any) -> list[Any]:
        """In the first program's symbols."""
        pairs = zip(_shapes(program), self._shapes, strict=True)
        names = {size_conditions.value_of(theirs, {}): size_conditions.value_of(ours, {}) for theirs, ours in pairs}
        names = {symbol: size for symbol, size in names.items() if not isinstance(symbol, int)}
        conditions = (truth.node.expr.xreplace(names) for truth in program.kiln_decisions)
        return list(dict.fromkeys(condition for condition in conditions if condition.free_symbols))

    def _values(self, symbol: Any, conditions: Sequence[Any]) -> list[int]:
        """The nearest to the example first, and a size of 1 last."""
        size, bounds = self._example[symbol], self._shape_env.var_to_range[symbol]
        numbers = (atom for each in conditions for atom in each.atoms() if atom.is_Rational or atom.is_Float)
        marks = {*self._example.values(), *(abs(int(number)) for number in numbers)}
        values = {*range(1, 17), *(mark + step for mark in marks for step in (-1, 0, 1))}
        values |= {mark * (size // mark + step) for mark in marks if mark for step in (0, 1)}
        least = 1 if size_conditions.admits_one(self._shape_env, symbol) else bounds.lower
        most = min(bounds.upper, max(_LARGEST_SIZE, _MOST_GROWTH * size))
        return sorted((v for v in values - {size} if least <= v <= most), key=lambda v: (v == 1, abs(v - size)))

    def _candidates(self, conditions: Sequence[Any]) -> Iterator[Sizes]:
        symbols = sorted(self._example.keys() & {s for each in conditions for s in each.free_symbols}, key=str)
        for moved in size_conditions.subsets(symbols):
            for values in itertools.product(*(self._values(symbol, conditions) for symbol in moved)):
                yield self._example | dict(zip(moved, values, strict=True))

    def sizes_for(self, conditions: Sequence[Any]) -> Sizes | None:
        """If it can, it keeps to what the operators needed on the first path."""
        for wanted in ([*conditions, *self._guards], conditions):
            for sizes in itertools.islice(self._candidates(conditions), _MOST_CANDIDATES):
                if _holds(wanted, sizes):
                    return sizes
        return None


def _free_axes(program: Any, call: Call, least: int) -> Any:
    """The program's dynamic axes, of those that have this size or more in the call."""
    collection = torch.export.ShapesCollection()
    for tensor, node in zip(tensors_of(call), traced_inputs(program), strict=True):
        axes = [axis for axis, size in enumerate(node.meta["val"].shape) if isinstance(size, torch.SymInt)]
        collection[tensor] = {axis: torch.export.Dim.AUTO for axis in axes if tensor.shape[axis] >= least}
    return collection


def other_paths(program: Any, call: Call, export: Export) -> list[tuple[Any, Call]]:
    """`program` was traced with its decisions left open. Gives a program and its example for each other path."""
    if any(isinstance(node.meta.get("val"), torch.SymInt) for node in program.graph.find_nodes(op="placeholder")):
        return []  # an int among the arguments is dynamic
    search, found = _Search(program), []

    def turns_from(taken: list[Any], start: list[Any]) -> list[list[Any]]:
        fresh = [condition for condition in taken if condition not in start]
        return [[*start, *fresh[:index], ~condition] for index, condition in enumerate(fresh)]

    waiting, traces = turns_from(search.conditions_of(program), []), 1
    while waiting and traces < _MOST_PATHS:
        if (sizes := search.sizes_for(wanted := waiting.pop(0))) is None:
            continue
        example, traces = resized(program, call, sizes), traces + 1
        other = export(example, _free_axes(program, example, 1))
        if other is None and 1 in sizes.values():  # a fixed size of 1 shares fewer steps, so it comes second
            other = export(example, _free_axes(program, example, 2))
        if other is not None:
            found.append((other, example))
            waiting += turns_from(search.conditions_of(other), wanted)
    return found
