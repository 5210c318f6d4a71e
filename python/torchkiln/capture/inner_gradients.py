"""Captures a model that differentiates as it runs, or uses `vmap`.

`torch.export` records operators before autograd and `torch.func` see them, and so misses the ones that those add.
Such a model is traced again from below both, into the same kind of graph.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, disable_proxy_modes_tracing, get_proxy_mode
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchkiln._torch_internals import (
    DispatchKey,
    TorchDispatchMode,
    are_transforms_active,
    is_dual_level_open,
    is_key_excluded,
    pop_mode_temporarily,
    saved_tensor_hooks,
    set_grad_enabled,
    without_pre_dispatch_functions,
)
from torchkiln.capture.diagnosis import advice, present_line
from torchkiln.errors import UnsupportedError

aten = torch.ops.aten
_ACCUMULATING = (torch.Tensor.backward, torch.autograd.backward)


class DifferentiatesError(BaseException):
    """Ends a trace that must be made from below autograd. A model's own `except Exception` must not stop it."""


class _Watch(torch.overrides.TorchFunctionMode):
    def __init__(self, is_below: bool, for_training: bool) -> None:
        super().__init__()
        self._is_settled, self._for_training = is_below, for_training
        self._has_met_hooks = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        if self._for_training and function in _ACCUMULATING:
            raise UnsupportedError(
                "The model calls backward() itself, which would add to the step's gradients."
                + advice("Take that gradient with torch.autograd.grad.", present_line())
            )
        # What such a hook gives back has its history only in autograd's own graph.
        self._has_met_hooks |= self._for_training and saved_tensor_hooks(True) is not None
        if self._has_met_hooks and function is torch.autograd.grad and (kwargs or {}).get("create_graph"):
            raise UnsupportedError(
                "The model takes a second derivative after an activation checkpoint, or under hooks on saved tensors."
                + advice("Turn the checkpoint off.", present_line())
            )
        # A transform's own entry and exit must run to their ends.
        is_transformed = are_transforms_active() or is_dual_level_open()
        is_transformed = is_transformed and "functorch" not in str(getattr(function, "__module__", ""))
        if not self._is_settled and (is_transformed or function in (torch.autograd.grad, *_ACCUMULATING)):
            self._is_settled = True
            raise DifferentiatesError
        return function(*args, **(kwargs or {}))


def _following(x: torch.Tensor, axes: list[int], mean: torch.Tensor, scale: torch.Tensor) -> list[torch.Tensor]:
    """A norm's saved mean and inverse deviation, with the gradients that they have as functions of `x`."""
    variance, centre = (each.reshape(mean.shape) for each in torch.var_mean(x.to(mean.dtype), axes, correction=0))
    return [mean + (centre - centre.detach()), scale - 0.5 * scale**3 * (variance - variance.detach())]


def _for_second_derivative(op: Any, args: Any) -> Any:
    """PyTorch differentiates these operators by rules that know where their statistics come from."""
    if op is aten.native_layer_norm_backward.default:
        return *args[:3], *_following(args[1], list(range(-len(args[2]), 0)), *args[3:5]), *args[5:]
    if op is aten.native_batch_norm_backward.default and args[7]:
        return *args[:5], *_following(args[1], [0, *range(2, args[1].dim())], *args[5:7]), *args[7:]
    return args


class _BelowAutograd(TorchDispatchMode):
    """Keeps in the graph what Kiln's own backward pass must know."""

    supports_higher_order_operators = True

    def __init__(self, tracer: Any) -> None:
        super().__init__()
        self._tracer = tracer
        self._is_enabled = self._has_gradients = torch.is_grad_enabled()
        # By identity: each copy that autograd has saved, and the tensor that it stands for.
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def mark_grad_mode(self) -> None:
        if self._has_gradients and torch.is_grad_enabled() != self._is_enabled:
            self._is_enabled = not self._is_enabled
            self._tracer.create_node("call_function", set_grad_enabled, (self._is_enabled,), {}).meta["val"] = None

    def _saved_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Autograd saves a result by detaching it, and gives it its history back when it is used."""
        with disable_proxy_modes_tracing():
            copy = tensor.detach()
        _, origin = self._saved[id(copy)] = copy, self._saved.get(id(tensor), (None, tensor))[1]
        self._tracer.tensor_tracker[copy] = self._tracer.tensor_tracker[origin]
        return copy

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Only a call that came through the dispatcher has the keys above this mode excluded.
        is_internal = op is aten.detach.default and not is_key_excluded(DispatchKey.Conjugate)
        if is_internal and args[0] in self._tracer.tensor_tracker:
            return self._saved_copy(args[0])
        if op is aten._has_same_storage_numel.default:  # forward mode asks this, only to choose a layout
            with disable_proxy_modes_tracing():
                return op(*args)
        if op is aten._efficientzerotensor.default:  # arithmetic on one goes through the meta device
            op = aten.zeros.default
        if op is not torch.ops.prim.device.default:
            self.mark_grad_mode()
        if self._has_gradients and self._is_enabled:
            args = _for_second_derivative(op, args)
        return op(*args, **(kwargs or {}))


def _branches_below_autograd(for_training: bool) -> contextlib.AbstractContextManager[Any]:
    """`torch.cond` traces its own backward, which from above would miss what an operator such as `linear` saves."""
    library = sys.modules["torch._higher_order_ops.cond"]
    original = library.materialize_as_graph

    def materialize(*args: Any, **kwargs: Any) -> Any:
        if for_training and torch.is_grad_enabled():
            raise UnsupportedError(
                "The model takes a second derivative through torch.cond, which PyTorch does not follow."
                + advice("Compute both sides, and choose with torch.where.", present_line())
            )
        with mock.patch("torch.fx.experimental.proxy_tensor._CURRENT_MAKE_FX_TRACER.pre_dispatch", False):
            module = original(*args, **kwargs)
        output = module.graph.output_node()
        output.args = (tuple(output.args[0]),)  # the serialiser takes no list
        module.recompile()
        return module

    return mock.patch.object(library, "materialize_as_graph", materialize)


@contextlib.contextmanager
def _below_autograd(for_training: bool) -> Iterator[None]:
    above: Any = get_proxy_mode()
    below = ProxyTorchDispatchMode(
        above.tracer,
        above.tracing_mode,
        _allow_fake_constant=above._allow_fake_constant,
        _error_on_data_dependent_ops=above._error_on_data_dependent_ops,
    )
    marks = _BelowAutograd(above.tracer)
    with (
        without_pre_dispatch_functions(),
        pop_mode_temporarily(DispatchKey.PreDispatch),
        sdpa_kernel(SDPBackend.MATH),  # the fused kernel's backward operator has no plain form
        _branches_below_autograd(for_training),
        below,
        marks,
    ):
        yield
    marks.mark_grad_mode()


@contextlib.contextmanager
def inner_gradients(is_below: bool, for_training: bool) -> Iterator[None]:
    """For use within a trace. Unless `is_below`, it raises `DifferentiatesError` where that is needed."""
    with _below_autograd(for_training) if is_below else contextlib.nullcontext(), _Watch(is_below, for_training):
        yield
