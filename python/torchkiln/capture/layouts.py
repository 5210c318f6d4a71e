"""Keeps in the trace what the model does with memory layouts."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from torchkiln._torch_internals import FakeTensor


def _is_called_by_the_model() -> bool:
    caller = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    return caller is not None and not caller.f_globals.get("__name__", "").startswith(("torch.", "torchkiln."))


def _alias(tensor: Any) -> Any:
    """An operator that returns its own argument would take that argument's place in the rest of the trace."""
    return torch.ops.aten.alias.default(tensor)


def _to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    may_copy = "memory_format" in kwargs and _is_called_by_the_model()
    return torch.Tensor.to(_alias(tensor) if may_copy else tensor, *args, **kwargs)


def _contiguous(tensor: Any, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    if _is_called_by_the_model():
        return torch.ops.aten.contiguous.default(_alias(tensor), memory_format=memory_format)
    return torch.Tensor.contiguous(tensor, memory_format=memory_format)


def _asserting_strides(query: Callable[..., Any]) -> Callable[..., Any]:
    def ask(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_called_by_the_model():
            torch.ops.aten._assert_tensor_metadata.default(tensor, stride=torch.Tensor.stride(tensor))
        return query(tensor, *args, **kwargs)

    return ask


@contextlib.contextmanager
def recording_layouts() -> Iterator[None]:
    """A question about strides, and a `contiguous()` that changes nothing, would leave no mark for the importer."""
    queries: dict[str, Any] = {
        name: _asserting_strides(getattr(torch.Tensor, name)) for name in ("stride", "is_contiguous")
    }
    with mock.patch.multiple(FakeTensor, contiguous=_contiguous, to=_to, **queries):
        yield
