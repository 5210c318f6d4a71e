"""Refuses the changes to a backward pass that `torch.export` would drop without a trace."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from torchkiln._torch_internals import pytree
from torchkiln.errors import UnsupportedError


def _refuse_hook(owner: str) -> None:
    raise UnsupportedError(
        f"{owner} has a backward hook, which torch.export drops. Remove it; for clipping, use max_grad_norm=."
    )


class RegisteredHooks:
    """Quick enough to check before each step, and keeps no model alive."""

    def __init__(self, model: Any) -> None:
        registry = torch.nn.modules.module
        self._tables = [("Every module", registry._global_backward_hooks, registry._global_backward_pre_hooks)]
        self._tables += [
            (f"The module '{name}'" if name else "The model", module._backward_hooks, module._backward_pre_hooks)
            for name, module in model.named_modules()
        ]
        self._parameters = [(name, weakref.ref(parameter)) for name, parameter in model.named_parameters()]

    def check(self) -> None:
        for owner, hooks, pre_hooks in self._tables:
            if hooks or pre_hooks:
                _refuse_hook(owner)
        for name, reference in self._parameters:
            if (p := reference()) is not None and (p._backward_hooks or p._post_accumulate_grad_hooks):
                _refuse_hook(f"The parameter '{name}'")


def _check_history(loss: Any) -> None:
    """Tracing builds a real autograd graph, in which a custom function on the way to a parameter has a node."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise UnsupportedError(
                f"The model uses the autograd.Function {node._forward_cls.__name__}, whose backward "
                "torch.export drops. "
                "Write it with plain operators: `y.detach() + (z - z.detach())` has y's value and z's gradient."
            )
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]


class _TensorHookWatch(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.register_hook:
            _refuse_hook("A tensor in the forward pass")
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def refusing_custom_backward(wrapper: Any, model: Any) -> Iterator[None]:
    """Watches the traces of `wrapper`, which is Kiln's own module around `model`."""
    RegisteredHooks(model).check()

    def check(module: Any, args: Any, results: Any) -> None:
        for loss in [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor)][:1]:
            _check_history(loss)

    with wrapper.register_forward_hook(check), _TensorHookWatch():
        yield
