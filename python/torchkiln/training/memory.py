"""`memory_limit`, and the sizes that it holds for."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from torchkiln import _core
from torchkiln.errors import InputError
from torchkiln.example import Method


def _shapes_in(value: Any) -> Iterator[list[int]]:
    if hasattr(value, "shape"):
        yield list(value.shape)
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _shapes_in(item)


def limit_memory(options: _core.TrainingOptions, limit: Any, example: Method) -> None:
    if limit is None:
        return
    if not (isinstance(limit, Real) and 1 <= float(limit) < 2**63):
        raise InputError(f"memory_limit is {limit!r}, but must be a number of bytes, such as 2 << 30.")
    options.memory_limit = int(float(limit))
    options.example_shapes = list(_shapes_in((example.args, example.kwargs)))
