"""Modules that stand around the user's own while it is captured."""

import functools
from typing import Any

import torch

from torchkiln.errors import InputError

# The attribute that holds the user's model. It is cut from every name afterwards.
WRAPPED = "kiln_wrapped_model"


class MethodOf(torch.nn.Module):
    """Makes another method the `forward`, which is the only one that `torch.export` traces."""

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        super().__init__()
        method = getattr(model, name, None)
        if not callable(method):
            raise InputError(f"{type(model).__name__} has no method '{name}'.")
        self.add_module(WRAPPED, model)

        @functools.wraps(method.forward if isinstance(method, torch.nn.Module) else method)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        self.forward = forward
