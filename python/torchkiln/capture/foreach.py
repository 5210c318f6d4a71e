"""The `_foreach` operators, as one call for each tensor of their lists."""

import functools
from collections.abc import Callable
from typing import Any

import torch

PREFIX = "aten::_foreach_"
_OTHER_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}


def _single(name: str, *args: Any, **kwargs: Any) -> Any:
    stem = name.rstrip("_")
    if stem == "norm":
        return torch.linalg.vector_norm(*args, **kwargs)
    if stem in ("addcmul", "addcdiv") and len(args) == 4:
        *tensors, value = args
        args, kwargs = (tensors[0], tensors[1] * value, tensors[2]), {}
    function = getattr(
        torch.Tensor if isinstance(args[0], torch.Tensor) else torch, name.replace(stem, _OTHER_NAMES.get(stem, stem))
    )
    return function(*args, **kwargs)


@functools.cache
def one_by_one(operator: Any) -> Callable[..., Any]:
    name = operator._schema.name.removeprefix(PREFIX)

    def decomposed(*args: Any, **kwargs: Any) -> Any:
        if name.startswith("addc") and operator._overloadname == "Tensor":  # it holds a number for each
            args = *args[:3], list(args[3])
        count = len(next(each for each in args if isinstance(each, list)))
        calls = zip(*(each if isinstance(each, list) else [each] * count for each in args), strict=True)
        results = [_single(name, *call, **kwargs) for call in calls]
        return [] if name.endswith("_") else results

    return decomposed
