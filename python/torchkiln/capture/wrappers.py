"""Modules that stand around the user's own while it is captured."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln.errors import InputError
from torchkiln.example import Method

# The attribute that holds the user's model. It is cut from every name afterwards.
WRAPPED = "kiln_wrapped_model"


@dataclass(frozen=True)
class OtherModule(Method):
    """A method that is the `forward` of another module, which holds the model or some of its state."""

    module: Any = None


class MethodOf(torch.nn.Module):
    """Makes another method the `forward`, which is the only one that `torch.export` traces."""

    def __init__(self, model: torch.nn.Module, name: str) -> None:
        super().__init__()
        method = model if name == "forward" else getattr(model, name, None)  # calling the model runs its hooks
        if not callable(method):
            raise InputError(f"{type(model).__name__} has no method '{name}'.")
        self.add_module(WRAPPED, model)

        @functools.wraps(method.forward if isinstance(method, torch.nn.Module) else method)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        self.forward = forward


class WithLoss(torch.nn.Module):
    """Takes the model's arguments and then a target. Gives the loss, and the model's results or a summary of them."""

    def __init__(self, model: torch.nn.Module, loss: Any, positional_count: int | None, summarize: Any = None) -> None:
        """With no `positional_count` the inputs have no names, but the module can be copied and pickled."""
        super().__init__()
        self.add_module(WRAPPED, model)
        self.kiln_loss = loss  # the C++ side knows this name
        self._summarize = summarize
        if positional_count is None:
            return

        def forward(*args: Any, **kwargs: Any) -> Any:
            return WithLoss.forward(self, *args, **kwargs)

        forward.__signature__ = _with_target(inspect.signature(model.forward), positional_count)  # type: ignore[attr-defined]
        self.forward = forward  # type: ignore[method-assign]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        results = getattr(self, WRAPPED)(*args[:-1], **kwargs)
        return self.kiln_loss(results, args[-1]), self._summarize(results) if self._summarize else results


def _with_target(signature: inspect.Signature, positional_count: int) -> inspect.Signature:
    """The target follows the arguments that the example passes by position; the rest can then only be keywords."""
    kinds = inspect.Parameter
    parameters = list(signature.parameters.values())
    names = [p.name for p in parameters if p.kind in (kinds.POSITIONAL_ONLY, kinds.POSITIONAL_OR_KEYWORD)][
        :positional_count
    ]
    names += [f"args_{index}" for index in range(positional_count - len(names))]
    target = "target"
    while target in signature.parameters:
        target = f"loss_{target}"
    keywords = [
        p if p.kind is kinds.VAR_KEYWORD else p.replace(kind=kinds.KEYWORD_ONLY)
        for p in parameters
        if p.name not in names and p.kind is not kinds.VAR_POSITIONAL
    ]
    return inspect.Signature([*(kinds(name, kinds.POSITIONAL_OR_KEYWORD) for name in (*names, target)), *keywords])
