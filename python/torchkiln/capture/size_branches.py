"""Finds the model's branches on a size of 0 or 1, such as `n > 1`, which tracing decides and leaves no guard for."""

import contextlib
import dis
import functools
import itertools
import linecache
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch

from torchkiln.capture import own_code, size_conditions
from torchkiln.capture.dynamic import Call, traced_inputs
from torchkiln.capture.size_conditions import Sizes, symbols_in, value_of
from torchkiln.capture.size_of_one import have_same_steps

_TORCH = str(Path(torch.__file__).parent) + "/"
_RELATIONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_SIGNS = {
    getattr(operator, name): sign for name, sign in zip(_RELATIONS, ["==", "!=", "<", "<=", ">", ">="], strict=True)
}
_SIGNS[bool] = "!="
# Each set of sizes that are 1 costs a trace. Further sets are refused untried.
_MOST_TRACES = 16
_MOST_SETS = 256


class Comparison(NamedTuple):
    relation: Callable[..., Any]
    operands: tuple[Any, ...]
    may_hide_another: bool


def _is_a_branch(caller: FrameType, truth: Any) -> bool:
    """An assertion has no other side, and its guard narrows the size's range."""
    file = caller.f_code.co_filename
    if not (isinstance(truth, torch.SymBool) and truth.node.hint is not None and own_code.is_own_file(file)):
        return False
    return not (file.startswith(_TORCH) or linecache.getline(file, caller.f_lineno).lstrip().startswith("assert"))


@functools.lru_cache(maxsize=1024)
def _may_hide_another(code: CodeType, line: int) -> bool:
    """`h > 1 or w > 1` comes to w only if h is 1. Finding out costs traces, which a library's lone test is spared."""
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    tests = [step.offset for step in dis.get_instructions(code) if step.opname == "COMPARE_OP"]
    return own_code.is_own_file(code.co_filename) or sum(offset in span for offset in tests for span in spans) > 1


@contextlib.contextmanager
def noting_comparisons(decisions: list[Any] | None) -> Iterator[list[Comparison]]:
    """With `decisions`, the model's own branches leave no guard. What they found true is added to that list."""
    noted: list[Comparison] = []
    outcomes: list[Any] = []
    guard, unequal = torch.SymBool.__bool__, torch.SymInt.__ne__

    def decide(truth: Any, caller: FrameType) -> bool:
        if decisions is None or not _is_a_branch(caller, truth):
            return bool(guard(truth))
        decisions.append(truth if truth.node.hint else torch.sym_not(truth))
        for index in [index for index, outcome in enumerate(outcomes) if outcome is truth]:
            del noted[index], outcomes[index]
        return bool(truth.node.hint)

    def noting(original: Callable[..., Any], relation: Callable[..., Any]) -> Callable[..., Any]:
        def compare(*operands: Any) -> Any:
            are_numbers = all(isinstance(each, int | float | torch.SymInt | torch.SymFloat) for each in operands)
            if not are_numbers or (caller := sys._getframe(1)).f_code.co_filename.startswith(_TORCH):
                return original(*operands)
            is_tested = relation is bool and decisions is not None and isinstance(operands[0], torch.SymInt)
            if is_tested and _is_a_branch(caller, truth := unequal(operands[0], 0)):
                return decide(truth, caller)
            outcomes.append(original(*operands))
            noted.append(Comparison(relation, operands, _may_hide_another(caller.f_code, caller.f_lineno)))
            return outcomes[-1]

        return compare

    relations = {name: getattr(operator, name) for name in _RELATIONS} | {"__bool__": bool}
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(torch.SymBool, "__bool__", lambda truth: decide(truth, sys._getframe(1))))
        for kind in (torch.SymInt, torch.SymFloat):
            for name, relation in relations.items():
                undo.enter_context(mock.patch.object(kind, name, noting(getattr(kind, name), relation)))
        yield noted


def _outcome(comparison: Comparison, sizes: Sizes) -> bool | None:
    try:
        return bool(comparison.relation(*(float(value_of(each, sizes)) for each in comparison.operands)))
    except (TypeError, ArithmeticError, AssertionError):  # a size from the data, or a division by zero
        return None


class SizeBranches:
    """Which small sizes a program must refuse. `export` traces fixed sizes."""

    def __init__(self, program: Any, call: Call, export: Callable[[Call], Any]) -> None:
        # The least value of each symbol that the model treats differently below it.
        self.least: dict[str, int] = {}
        # For what it treats differently only when several are small.
        self.conditions: list[str] = []
        self._program, self._call, self._export = program, call, export
        noted = sorted(program.kiln_comparisons, key=lambda c: c.may_hide_another)
        distinct = {(c.relation, *(value_of(each, {}) for each in c.operands)): c for c in noted}
        numbers = [each for c in distinct.values() for each in c.operands if not isinstance(each, int | float)]
        if not numbers:
            return
        self._shape_env = numbers[0].node.shape_env
        self._example = size_conditions.example_sizes(self._shape_env)
        self._comparisons = [c for c in distinct.values() if _outcome(c, self._example) is not None]
        self._shown = symbols_in([size for node in traced_inputs(program) for size in node.meta["val"].shape])
        for symbol in self._small(symbols_in(numbers)):
            if self._turned({symbol: 0}):
                self.least[str(symbol)] = 1
            if self._turned({symbol: 1}) and not self._has_same_steps([symbol]):
                self.least[str(symbol)] = 2
        self._add_conditions()

    def _small(self, symbols: set[Any]) -> list[Any]:
        """Those that may still be 1."""
        known = (symbol for symbol in symbols if self._example.get(symbol) and self.least.get(str(symbol)) != 2)
        return sorted((symbol for symbol in known if size_conditions.admits_one(self._shape_env, symbol)), key=str)

    def _turns(self, comparison: Comparison, sizes: Sizes) -> bool:
        return _outcome(comparison, self._example | sizes) != _outcome(comparison, self._example)

    def _turned(self, sizes: Sizes) -> bool:
        return any(self._turns(comparison, sizes) for comparison in self._comparisons)

    def _has_same_steps(self, ones: Collection[Any]) -> bool:
        if not self._shown.issuperset(ones):
            return False  # a dynamic int
        try:
            resized = size_conditions.resized(self._program, self._call, self._example | dict.fromkeys(ones, 1))
            return have_same_steps(self._program, self._export(resized))
        except Exception:  # whatever the model raises at that size
            return False

    def _deciding(self, ones: tuple[Any, ...]) -> list[Any]:
        """Those of these sizes that the model's path may depend on when all are 1."""
        turned = [c for c in self._comparisons if self._turns(c, dict.fromkeys(ones, 1))]
        compared = symbols_in([each for comparison in turned for each in comparison.operands])
        return [symbol for symbol in ones if symbol in compared or any(c.may_hide_another for c in turned)]

    def _turning_sizes(self, comparison: Comparison) -> Iterator[Sizes]:
        """Tracing takes each size for 2 or more, so it has a guard unless a 0 or a 1 is needed to turn the outcome."""
        symbols = self._small(symbols_in(comparison.operands))
        for small in filter(None, _sets_of(symbols)):
            zeros = {symbol: 0 for symbol in small if str(symbol) not in self.least}
            for rest in ({}, dict.fromkeys(symbols, 2)):
                for sizes in (rest | dict.fromkeys(small, 1), rest | dict.fromkeys(small, 1) | zeros):
                    if self._turns(comparison, sizes):
                        yield sizes

    def _add_conditions(self) -> None:
        turning = [(c, sizes) for c in self._comparisons if (sizes := list(self._turning_sizes(c)))]
        if not turning:
            return
        among = self._small(self._shown.union(*(symbols_in(comparison.operands) for comparison, _ in turning)))
        turned = [ones for ones in _sets_of(among) if self._turned(dict.fromkeys(ones, 1))]
        harmless = [ones for ones in turned[:_MOST_TRACES] if self._has_same_steps(self._deciding(ones))]
        exceptions = [f"({size_conditions.exactly_ones(self._shape_env, ones, among)})" for ones in harmless]
        for comparison, found in turning:
            is_settled = all(0 not in sizes.values() and self._turned(_ones_of(sizes)) for sizes in found)
            doubtful = (ones for ones in turned if ones not in harmless)
            if not is_settled or any(self._turns(comparison, dict.fromkeys(ones, 1)) for ones in doubtful):
                self.conditions.append(" or ".join([self._as_traced(comparison), *exceptions]))

    def _as_traced(self, comparison: Comparison) -> str:
        left, right, *_ = (size_conditions.as_code(self._shape_env, value_of(n, {})) for n in (*comparison.operands, 0))
        code = f"({left}) {_SIGNS[comparison.relation]} ({right})"
        return code if _outcome(comparison, self._example) else f"not ({code})"


def _sets_of(symbols: list[Any]) -> list[tuple[Any, ...]]:
    """The smallest, and the whole."""
    return list(dict.fromkeys([*itertools.islice(size_conditions.subsets(symbols), _MOST_SETS), tuple(symbols)]))


def _ones_of(sizes: Sizes) -> Sizes:
    return {symbol: 1 for symbol, size in sizes.items() if size == 1}
