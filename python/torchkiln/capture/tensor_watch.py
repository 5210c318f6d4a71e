"""Sees each call on a tensor during a trace, to follow what `torch.export` does not: `.data`, and real tensors."""

import sys
from typing import Any

import torch

from torchkiln._torch_internals import (
    DisableTorchFunction,
    TensorBase,
    disable_current_modes,
    is_fake,
    set_grad_enabled,
    unset_fake_temporarily,
)
from torchkiln.capture.diagnosis import advice, present_line
from torchkiln.capture.recorder import flat, is_dense
from torchkiln.errors import CaptureError

_DATA: Any = vars(TensorBase)["data"]
_ABOUT_GRADIENTS = [vars(TensorBase)[name] for name in ("requires_grad", "grad_fn", "is_leaf")]
_DESCRIBING = frozenset({"__get__", "__len__", "size", "dim", "numel", "stride"})
_IN_PLACE_OPERATORS = frozenset({"__iadd__", "__isub__", "__imul__", "__itruediv__", "__ifloordiv__", "__setitem__"})


class TensorWatch(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # All by the identity of a tensor. `traced` has what stands for a real parameter or buffer.
        self.traced: dict[int, torch.Tensor] = {}
        self.read: dict[int, torch.Tensor] = {}
        self._rebound: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._differentiated: dict[int, torch.Tensor] = {}
        self._backups: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._trained: set[int] = set()
        self._trained_stand_ins: set[int] = set()
        self.is_asked_about_gradients = False

    def begin(self, real: list[torch.Tensor], traced: list[torch.Tensor]) -> None:
        self.traced = {id(tensor): stand_in for tensor, stand_in in zip(real, traced, strict=True)}
        self._trained = {t.untyped_storage()._cdata for t in real if t.requires_grad and is_dense(t)}
        self._trained_stand_ins = {id(self.traced[id(t)]) for t in real if t.requires_grad}

    def undo(self) -> None:
        with torch.inference_mode():
            for tensor, contents in reversed(self._backups.values()):
                tensor.data.copy_(contents)

    def present(self, value: Any) -> Any:
        """What holds the tensor's value now."""
        if type(value) in (tuple, list):
            return type(value)(map(self.present, value))
        if not isinstance(value, torch.Tensor):
            return value
        value = self.traced.get(id(value), value)
        return self._rebound[id(value)][1] if id(value) in self._rebound else value

    def rebound_among(self, values: list[Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [self._rebound[id(value)] for value in values if id(value) in self._rebound]

    def _rebind(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """`tensor.data = data`. Views that were taken earlier keep the old values."""
        value = data.detach()
        if tensor.requires_grad and self._is_training:
            if id(self.present(tensor)) in self._differentiated or tensor.shape != data.shape:
                fix = "`new.detach() + (old - old.detach())` has the new value and the old one's gradient."
                raise CaptureError(
                    "The model assigns to the .data of a tensor that its backward pass reads, which changes the "
                    f"gradients in a way that Kiln cannot follow.{advice(fix, present_line())}"
                )
            with torch.enable_grad():
                value = tensor.clone()
            value.detach().copy_(data.detach())
        self._rebound[id(tensor)] = tensor, value

    def __enter__(self) -> "TensorWatch":
        self._is_training = self._has_marked_gradients = torch.is_grad_enabled()
        return super().__enter__()  # type: ignore[no-any-return]

    def _follow_grad_mode(self, function: Any, args: Any) -> None:
        """Autograd turns gradients off and on around its hooks with no mark, so a `no_grad` in one would never end."""
        if function is set_grad_enabled:
            self._has_marked_gradients = args[0]
        elif self._is_training and not self._has_marked_gradients and torch.is_grad_enabled():
            self._has_marked_gradients = True
            set_grad_enabled(True)

    def _note_real(self, tensor: torch.Tensor, name: str, is_first: bool) -> None:
        if name not in _DESCRIBING:
            self.read[id(tensor)] = tensor
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if is_first and is_in_place and is_dense(tensor) and id(tensor) not in self._backups:
            with DisableTorchFunction(), disable_current_modes(), unset_fake_temporarily():
                self._backups[id(tensor)] = tensor, tensor.detach().clone()

    def _detached(self, value: Any) -> Any:
        """The importer would take a frozen tensor in a parameter's memory for the parameter.

        Nor would it know that the model has frozen a parameter for a while, as a GAN does with its critic.
        """
        if type(value) in (tuple, list):
            return type(value)(map(self._detached, value))
        if id(value) in self._trained_stand_ins and not value.requires_grad:
            return value.detach()
        is_frozen = type(value) is torch.Tensor and not value.requires_grad and is_dense(value)
        return value.detach() if is_frozen and value.untyped_storage()._cdata in self._trained else value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the branches of torch.cond, which may change nothing
            return function(*args, **kwargs)
        self._follow_grad_mode(function, args)
        field = getattr(function, "__self__", None)
        if is_about_gradients := any(field is each for each in _ABOUT_GRADIENTS):
            self.is_asked_about_gradients |= not sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
        if field is _DATA:
            if function.__name__ == "__set__":
                return self._rebind(self.traced.get(id(args[0]), args[0]), self.present(args[1]))
            function = torch.Tensor.detach
        args, kwargs = self.present(args), {key: self.present(value) for key, value in kwargs.items()}
        tensors = [value for value in flat((*args, *kwargs.values())) if isinstance(value, torch.Tensor)]
        for tensor in tensors:
            if not is_fake(tensor):
                is_first = tensor is tensors[0] or any(tensor is each for each in flat(args[:1]))
                self._note_real(tensor, getattr(function, "__name__", ""), is_first)
        if not self._is_training or is_about_gradients or function is torch.Tensor.requires_grad_:
            return function(*args, **kwargs)
        results = function(*self._detached(args), **{key: self._detached(value) for key, value in kwargs.items()})
        if any(isinstance(result, torch.Tensor) and result.requires_grad for result in flat([results])):
            self._differentiated.update({id(tensor): tensor for tensor in tensors})
        return results
