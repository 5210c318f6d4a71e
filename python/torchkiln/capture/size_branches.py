"""Finds the model's branches on a size of 0 or 1, such as `n > 1`, which tracing decides and leaves no guard for."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from torchkiln._torch_internals import pytree
from torchkiln.capture.dynamic import Call, tensors_of, traced_inputs
from torchkiln.capture.size_of_one import have_same_steps

_TORCH = str(Path(torch.__file__).parent) + "/"
_RELATIONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


class Comparison(NamedTuple):
    relation: Callable[..., Any]
    operands: tuple[Any, ...]


@contextlib.contextmanager
def noting_comparisons() -> Iterator[list[Comparison]]:
    noted: list[Comparison] = []

    def noting(original: Callable[..., Any], relation: Callable[..., Any]) -> Callable[..., Any]:
        def compare(*operands: Any) -> Any:
            are_numbers = all(isinstance(each, int | float | torch.SymInt | torch.SymFloat) for each in operands)
            if are_numbers and not sys._getframe(1).f_code.co_filename.startswith(_TORCH):
                noted.append(Comparison(relation, operands))
            return original(*operands)

        return compare

    relations = {name: getattr(operator, name) for name in _RELATIONS} | {"__bool__": bool}
    with contextlib.ExitStack() as undo:
        for kind in (torch.SymInt, torch.SymFloat):
            for name, relation in relations.items():
                undo.enter_context(mock.patch.object(kind, name, noting(getattr(kind, name), relation)))
        yield noted


def _value(number: Any, sizes: dict[Any, int]) -> Any:
    return number.node.expr.xreplace(sizes) if isinstance(number, torch.SymInt | torch.SymFloat) else number


def _outcomes(comparisons: list[Comparison], sizes: dict[Any, int]) -> list[bool | None]:
    def outcome(comparison: Comparison) -> bool | None:
        try:
            return bool(comparison.relation(*(float(_value(each, sizes)) for each in comparison.operands)))
        except (TypeError, ArithmeticError, AssertionError):  # a size from the data, or a division by zero
            return None

    return list(map(outcome, comparisons))


def _resized(program: Any, call: Call, sizes: dict[Any, int]) -> Call:
    nodes = {id(tensor): node for tensor, node in zip(tensors_of(call), traced_inputs(program), strict=True)}

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_zeros([int(_value(size, sizes)) for size in nodes[id(tensor)].meta["val"].shape])

    resized: Call = pytree.tree_map_only(torch.Tensor, resize, call)
    return resized


def least_sizes(program: Any, call: Call, export: Callable[[Call], Any]) -> dict[str, int]:
    """The least value of each symbol that the model treats differently below it. `export` traces fixed sizes."""
    distinct = {(c.relation, *(_value(each, {}) for each in c.operands)): c for c in program.kiln_comparisons}
    comparisons = list(distinct.values())
    numbers = [each for comparison in comparisons for each in comparison.operands if not isinstance(each, int | float)]
    if not numbers:
        return {}
    shape_env = numbers[0].node.shape_env
    known = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    example = {symbol: int(value) for symbol, value in known.items() if symbol.is_integer}
    expected = _outcomes(comparisons, example)
    least = {}
    for symbol in {symbol for number in numbers for symbol in number.node.expr.free_symbols} & example.keys():
        lowest = shape_env.var_to_range[symbol].lower
        if lowest > 2 or example[symbol] == 0:
            continue
        if _outcomes(comparisons, example | {symbol: 0}) != expected:
            least[str(symbol)] = 1
        one = example | {symbol: 1}
        if _outcomes(comparisons, one) != expected and not _has_same_steps(program, call, one, symbol, export):
            least[str(symbol)] = 2
    return least


def _has_same_steps(
    program: Any, call: Call, sizes: dict[Any, int], symbol: Any, export: Callable[[Call], Any]
) -> bool:
    shapes = (size for node in traced_inputs(program) for size in node.meta["val"].shape)
    if not any(isinstance(size, torch.SymInt) and symbol in size.node.expr.free_symbols for size in shapes):
        return False  # a dynamic int
    try:
        return have_same_steps(program, export(_resized(program, call, sizes)))
    except Exception:  # whatever the model raises at that size
        return False
