"""Watches a trace for changes to the backward pass, and refuses those that a trainer would not follow."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from torchkiln._torch_internals import DisableTorchFunction, disable_current_modes, pytree
from torchkiln.capture.custom_functions import CustomFunctions, fault_of
from torchkiln.capture.recorder import flat, history_of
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


def _check_saved(node: Any) -> None:
    """In a trace a write through `.data` counts as a change, which unpacking a saved tensor then reports."""
    for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
        if any(saved is not None and saved.unpack_hook for saved in flat([getattr(node, name)])):
            continue  # a checkpoint's hook would compute the tensor again
        try:
            getattr(node, "saved_tensors" if isinstance(node, BackwardCFunction) else name.removeprefix("_raw"))
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                raise UnsupportedError(
                    f"The model changes a tensor in place after using it, and {node.name()} reads that tensor in the "
                    "backward pass.\n  Fix: Change it before its use, or use a clone() of it."
                ) from None


def _check_history(loss: Any) -> None:
    """Tracing builds a real autograd graph, which has a node for each step on the way to a parameter."""
    for node in history_of(loss):
        if isinstance(node, BackwardCFunction) and (fault := fault_of(node)):
            raise UnsupportedError(
                f"Kiln cannot follow the backward of the autograd.Function {node._forward_cls.__name__}: {fault}\n"
                '  Fix: torch.compile(model, backend="kiln") leaves that function to PyTorch.'
            )
        _check_saved(node)


def _check_flags(loss: Any, model: Any, flags: dict[str, bool]) -> None:
    """PyTorch trains what requires a gradient once the forward pass is over."""
    changed = {id(p): name for name, p in model.named_parameters() if flags.get(name) == (not p.requires_grad)}
    for node in history_of(loss) if changed else ():
        if name := changed.get(id(getattr(node, "variable", None))):
            raise UnsupportedError(
                f"The model changes requires_grad of '{name}', and leaves it so.\n"
                "  Fix: Call the model once before compiling, or set it outside forward()."
            )


class _TensorHookWatch(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.register_hook:
            _refuse_hook("A tensor in the forward pass")
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def refusing_custom_backward(wrapper: Any, model: Any) -> Iterator[None]:
    """Watches the traces of `wrapper`, which is Kiln's own module around `model`."""
    RegisteredHooks(model).check()
    flags = {name: parameter.requires_grad for name, parameter in model.named_parameters()}

    def check(module: Any, args: Any, results: Any) -> None:
        for loss in [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor)][:1]:
            with DisableTorchFunction(), disable_current_modes():
                _check_history(loss)
                _check_flags(loss, model, flags)

    with wrapper.register_forward_hook(check), _TensorHookWatch(), CustomFunctions(model).tracing_backwards():
        yield
