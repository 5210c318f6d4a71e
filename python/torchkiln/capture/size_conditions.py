"""The sizes of a traced program at other values than the example's, and conditions on them for each call."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from torchkiln._torch_internals import ShapeGuardPythonPrinter, pytree
from torchkiln.capture.dynamic import Call, tensors_of, traced_inputs

Sizes = dict[Any, int]


def value_of(number: Any, sizes: Sizes) -> Any:
    return number.node.expr.xreplace(sizes) if isinstance(number, torch.SymInt | torch.SymFloat) else number


def symbols_in(numbers: Collection[Any]) -> set[Any]:
    symbolic = (number for number in numbers if isinstance(number, torch.SymInt | torch.SymFloat))
    return {symbol for number in symbolic for symbol in number.node.expr.free_symbols}


def example_sizes(shape_env: Any) -> Sizes:
    known = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return {symbol: int(value) for symbol, value in known.items() if symbol.is_integer}


def resized(program: Any, call: Call, sizes: Sizes) -> Call:
    """The call's own values, cut short or repeated."""
    nodes = {id(tensor): node for tensor, node in zip(tensors_of(call), traced_inputs(program), strict=True)}

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        shape = [int(value_of(size, sizes)) for size in nodes[id(tensor)].meta["val"].shape]
        if tensor.numel() == 0:
            return tensor.new_zeros(shape)
        for axis, size in enumerate(shape):
            if size != tensor.shape[axis]:
                tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
        return tensor

    other: Call = pytree.tree_map_only(torch.Tensor, resize, call)
    return other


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
