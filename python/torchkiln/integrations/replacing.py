"""Gives a model's work to a program, and makes whatever still needs the model's weights fail with that cause."""

import copy
import types
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.errors import InputError, UnsupportedError
from torchkiln.integrations.generating import generate
from torchkiln.models.hub_inputs import position_limit
from torchkiln.program import Program

# Where `peft` keeps which adapters are in force, and how strongly.
_ADAPTER_SETTINGS = frozenset(
    ("active_adapter", "_active_adapter", "_adapters_disabled", "_disable_adapters", "merged_adapters", "scaling")
)


def _makeup(model: Any) -> list[tuple[type, dict[str, Any]]]:
    """What a program has fixed, and the libraries change without reading a weight."""
    return [
        (type(module), {name: vars(module)[name] for name in vars(module).keys() & _ADAPTER_SETTINGS})
        for module in model.modules()
    ]


class _Method:
    """Unlike a closure, it follows the model into a copy or a pickle."""

    def __init__(self, function: Callable[..., Any], model: Any, program: Program) -> None:
        self._function, self._model, self._program = function, model, program
        self._makeup = copy.deepcopy(_makeup(model))

    @property
    def __wrapped__(self) -> Any:
        """Libraries choose what to pass by the method's signature."""
        return types.MethodType(getattr(type(self._model), self._function.__name__), self._model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._model.training:
            raise UnsupportedError(
                "After drop_in() a model cannot train, and this one is in training mode. Call .eval()."
            )
        if _makeup(self._model) != self._makeup:
            raise UnsupportedError(
                "The model's layers or adapters have changed since drop_in(), and its program cannot follow. "
                "Load the model again, choose the adapter, and then call drop_in()."
            )
        return self._function(self._model, self._program, *args, **kwargs)


def forward(model: Any, program: Program, /, *args: Any, **kwargs: Any) -> Any:
    # The configuration may have changed since the program was compiled.
    for name in ("output_hidden_states", "output_attentions"):
        if kwargs.get(name) is None and getattr(model.config, name, False):
            kwargs[name] = True
    try:
        return program(*args, **kwargs)
    except InputError:
        tokens, limit = kwargs.get("input_ids"), position_limit(model.config)
        if tokens is None or limit is None or tokens.shape[-1] <= limit:
            raise
        raise InputError(
            f"The text has {tokens.shape[-1]} tokens, and this model has {limit} positions. Pass truncation=True."
        ) from None


def _refuse_weights(module: Any, *_: Any) -> None:
    raise UnsupportedError(
        f"drop_in() has freed the weights of this {type(module).__name__}, so only the whole model's forward() and "
        "generate() work. Save the program that drop_in() returned, or load the model again."
    )


def check_replaceable(model: Any) -> None:
    name = type(model).__name__
    if "forward" in vars(model):
        raise InputError(f"This {name}'s forward has already been replaced. Load the model again.")
    if model.training:
        raise InputError(f"This {name} is in training mode. Call .eval() first.")
    if model.device.type not in ("cpu", "meta"):
        raise InputError(f"This {name} is on '{model.device}', and Kiln's engine runs on the CPU. Pass device='cpu'.")
    if model._forward_hooks or model._forward_pre_hooks:
        raise InputError(f"This {name}'s hooks would run both in the program and around it. Add them after drop_in().")


def replace(model: Any, program: Program) -> None:
    model.forward = _Method(forward, model, program)
    if model.can_generate():
        model.generate = _Method(generate, model, program)
    for module in model.modules():
        # Empty ones still tell the model's device and dtype.
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.nn.Parameter(torch.empty(0, dtype=weight.dtype), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty(0, dtype=buffer.dtype))
        module.register_state_dict_pre_hook(_refuse_weights)
        if module is not model:
            module.register_forward_pre_hook(_refuse_weights)
    model.register_load_state_dict_pre_hook(_refuse_weights)
