"""Keeps an `autograd.Function`'s own backward, which `torch.export` would drop.

The backward is traced straight after the forward, on a stand-in for the gradient. One more operator then ties the two.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torchkiln._torch_internals import DisableTorchFunction, WithoutAutograd, are_transforms_active
from torchkiln.capture.recorder import flat
from torchkiln.capture.snapshot import Snapshot

_PLAIN = (torch.Tensor, torch.dtype, torch.SymInt, int, float, str, type(None))
_CONTROL = [f"torch._higher_order_ops.{name}" for name in ("cond", "while_loop", "map", "scan", "associative_scan")]

_library = torch.library.Library("kiln", "FRAGMENT")
_library.define("custom_backward(Tensor value, Tensor incoming, Tensor[] inputs, Tensor[] gradients) -> Tensor")
_library.impl("custom_backward", lambda value, *_: value.clone(), "CompositeExplicitAutograd")


def with_custom_backward(
    value: torch.Tensor, incoming: torch.Tensor, inputs: list[torch.Tensor], gradients: list[torch.Tensor]
) -> torch.Tensor:
    """`gradients` were computed from `incoming`, which is `value.detach()` and stands for the value's gradient."""
    tied: torch.Tensor = torch.ops.kiln.custom_backward(value, incoming, inputs, gradients)
    return tied


def _is_among(value: Any, values: Sequence[Any] | None) -> bool:
    return any(value is each for each in values or ())


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The backward needs the gradients of all results at once."""
    return tensors[0] if len(tensors) == 1 else torch.cat([tensor.flatten() for tensor in tensors])


def _parted(whole: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    pieces = [whole] if len(like) == 1 else whole.split([tensor.numel() for tensor in like])
    return [piece.reshape(each.shape).to(each.dtype).clone() for piece, each in zip(pieces, like, strict=True)]


class _Context:
    """What the backward sees, before autograd has taken the saved tensors over."""

    def __init__(self, context: Any) -> None:
        vars(self).update(vars(context))
        self._context = context
        self.saved_tensors = tuple(each if each is None else each.clone() for each in context.to_save or ())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def _versions(context: Any) -> list[tuple[torch.Tensor, int]]:
    return [(value, value._version) for value in flat(vars(context).values()) if isinstance(value, torch.Tensor)]


def _has_kilns_rule(context: Any) -> bool:
    """Kiln itself differentiates branches, loops, and those of torchvision's operators that it imports."""
    kind = context._forward_cls
    return kind.__module__ in _CONTROL or kind.__name__.startswith("GeneratedBackwardFor_torchvision_")


def fault_of(context: Any) -> str | None:
    """Why a node of the autograd graph cannot be trained through. It matters only if the loss reaches the node."""
    if any(tensor._version != version for tensor, version in getattr(context, "kiln_held", ())):
        return "a tensor that it keeps on its context is changed in place afterwards"
    return getattr(context, "kiln_fault", None if _has_kilns_rule(context) else "it runs inside an operator")


class CustomFunctions:
    """Covers the traces of one model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._checked: set[type] = set()

    @contextlib.contextmanager
    def _refusing_changes(self, context: Any) -> Iterator[None]:
        """A snapshot takes a while, so a function's later uses are spared it unless they keep an object."""
        kind = context._forward_cls
        if kind in self._checked and all(isinstance(value, _PLAIN) for value in flat(vars(context).values())):
            yield
            return
        before = Snapshot(self._model)
        versions = {path: tensor._version for path, tensor in before.tensors.items() if not tensor.is_inference()}
        try:
            yield
            changed = before.changed_in(Snapshot(self._model))
        finally:
            before.restore()
        if changed := changed + [path for path, version in versions.items() if before.values[path]._version != version]:
            raise NotImplementedError(f"it changes '{changed[0]}', which only a forward pass can do")
        self._checked.add(kind)

    def _tied(self, context: Any, inputs: dict[int, torch.Tensor], results: Sequence[Any]) -> list[Any]:
        """The results, with the gradients that the backward gives."""
        tensors = [each for each in results if isinstance(each, torch.Tensor)]
        flowing = [each for each in tensors if not _is_among(each, context.non_differentiable)]
        flowing = [each for each in flowing if each.is_floating_point() or each.is_complex()]
        if not (flowing and inputs):
            return list(results)
        value = _joined(flowing)
        incoming, shown = value.detach(), _Context(context)
        copies = list(zip(context.to_save or (), shown.saved_tensors, strict=True))
        with torch.no_grad(), self._refusing_changes(context):
            pieces = iter(_parted(incoming, flowing))
            given = [
                next(pieces) if _is_among(y, flowing) else torch.zeros_like(y) if _is_among(y, tensors) else None
                for y in results
            ]
            gradients = list(flat([BackwardCFunction.apply(shown, *given)]))
        for saved, copy in copies:
            if copy is not None and copy._version > 0 and not _is_among(saved, results):
                raise NotImplementedError("it changes a saved tensor in place")
        pairs = [(x, gradients[position]) for position, x in inputs.items() if gradients[position] is not None]
        if not pairs:
            return list(results)
        with WithoutAutograd():
            tied = with_custom_backward(value, incoming, [x for x, _ in pairs], [gradient for _, gradient in pairs])
            pieces = iter(_parted(tied, flowing))
            new = [next(pieces) if _is_among(y, flowing) else y for y in results]
            return [y.copy_(z) if _is_among(y, context.dirty_tensors) else z for y, z in zip(results, new, strict=True)]

    def _run(self, context: Any, forward: Callable[..., Any], *given: Any, **options: Any) -> Any:
        """Autograd turns gradients off around it, and leaves no mark of that in a trace."""
        kind = context._forward_cls
        has_setup = kind.setup_context is not torch.autograd.Function.setup_context
        args = given if has_setup else given[1:]
        torch.set_grad_enabled(True)
        try:
            # To ask about requires_grad also has the model captured again when a parameter is unfrozen.
            inputs = {i: x.clone() for i, x in enumerate(args) if isinstance(x, torch.Tensor) and x.requires_grad}
            with torch.no_grad():
                whole = forward(*given, **options)
                if has_setup:
                    kind.setup_context(context, args, whole)
            results, held = whole if isinstance(whole, tuple) else (whole,), _versions(context)
            try:
                _check_form(context, args, options, results)
                tied = self._tied(context, inputs, results)
            except Exception as error:  # whatever the backward raises
                context.kiln_fault = str(error).strip() or repr(error)
                return whole
            context.kiln_fault, context.kiln_held = None, held
            tied = [_keeping_saved(context, args, old, new) for old, new in zip(results, tied, strict=True)]
            return tuple(tied) if isinstance(whole, tuple) else tied[0]
        finally:
            with DisableTorchFunction():
                torch.set_grad_enabled(False)

    @contextlib.contextmanager
    def tracing_backwards(self) -> Iterator[None]:
        """`apply` is native code that a model may hold under any name, but it makes a context before it calls."""
        thread = threading.current_thread()

        def begin(context: Any) -> None:
            is_traced = threading.current_thread() is thread and get_proxy_mode() is not None
            if not (is_traced and torch.is_grad_enabled()) or are_transforms_active() or _has_kilns_rule(context):
                return
            forward = context._forward_cls.forward

            @functools.wraps(forward)
            def once(*args: Any, **kwargs: Any) -> Any:
                undo.close()
                return self._run(context, forward, *args, **kwargs)

            undo.enter_context(mock.patch.object(context._forward_cls, "forward", staticmethod(once)))

        with contextlib.ExitStack() as undo, mock.patch.object(BackwardCFunction, "__init__", begin):
            yield


def _check_form(context: Any, args: Sequence[Any], options: dict[str, Any], results: Sequence[Any]) -> None:
    if any(isinstance(value, torch.Tensor) and value.requires_grad for value in options.values()):
        raise NotImplementedError("it is given a tensor by keyword")
    stopped = [y for y in results if _is_among(y, context.non_differentiable) and y.is_floating_point()]
    if any(_is_among(y, args) or _is_among(y._base, [x for x in args if x is not None]) for y in stopped):
        raise NotImplementedError("it marks an argument as not differentiable")


def _keeping_saved(context: Any, args: Sequence[Any], old: Any, new: Any) -> Any:
    """Autograd must get the very result that was saved, and a second derivative must find it tied."""
    if old is new or not _is_among(old, context.to_save) or _is_among(old, args):
        return new
    mode: Any = get_proxy_mode()
    mode.tracer.tensor_tracker[old] = mode.tracer.tensor_tracker[new]
    return old
