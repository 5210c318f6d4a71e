"""Refuses the changes to a backward pass that `torch.export` would drop without a trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torchkiln._torch_internals import pytree
from torchkiln.errors import UnsupportedError


def _refuse_hook(owner: str) -> None:
    raise UnsupportedError(
        f"{owner} has a backward hook, which torch.export drops. Remove it; for clipping, use max_grad_norm=."
    )


def _check_registered_hooks(model: Any) -> None:
    registry = torch.nn.modules.module
    if registry._global_backward_hooks or registry._global_backward_pre_hooks:
        _refuse_hook("Every module")
    for name, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            _refuse_hook(f"The module '{name}'" if name else "The model")
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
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
    _check_registered_hooks(model)

    def check(module: Any, args: Any, results: Any) -> None:
        for loss in [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor)][:1]:
            _check_history(loss)

    with wrapper.register_forward_hook(check), _TensorHookWatch():
        yield
