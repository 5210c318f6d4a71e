"""The sizes of a traced program at other values than the example's, and conditions on them for each call."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from torchkiln._torch_internals import ShapeGuardPythonPrinter

Sizes = dict[Any, int]


def value_of(number: Any, sizes: Sizes) -> Any:
    return number.node.expr.xreplace(sizes) if isinstance(number, torch.SymInt | torch.SymFloat) else number


def symbols_in(numbers: Collection[Any]) -> set[Any]:
    symbolic = (number for number in numbers if isinstance(number, torch.SymInt | torch.SymFloat))
    return {symbol for number in symbolic for symbol in number.node.expr.free_symbols}


def example_sizes(shape_env: Any) -> Sizes:
    known = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return {symbol: int(value) for symbol, value in known.items() if symbol.is_integer}


def admits_one(shape_env: Any, symbol: Any) -> bool:
    return bool(shape_env.var_to_range[symbol].lower <= 2)


def subsets(symbols: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """The smallest first."""
    return (subset for count in range(len(symbols) + 1) for subset in itertools.combinations(symbols, count))


def as_code(shape_env: Any, expression: Any) -> str:
    """In the form of `torch.export`'s own guards."""
    sources = shape_env.var_to_sources
    printer = ShapeGuardPythonPrinter(sources, lambda s: s.name() if callable(s.name) else s.name, sources)
    return str(printer.doprint(expression))


def exactly_ones(shape_env: Any, ones: Collection[Any], among: Sequence[Any]) -> str:
    return " and ".join(f"{as_code(shape_env, symbol)} {'==' if symbol in ones else '!='} 1" for symbol in among)
