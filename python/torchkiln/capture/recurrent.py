"""Lets recurrent layers and `ctc_loss` be captured with lengths that vary.

PyTorch finds their shapes by running them step by step on fake tensors, which is slow and fixes the lengths.
The graph records only the operator as a whole, so anything with the same shapes and strides can stand in.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from torchkiln._torch_internals import DispatchKey, is_fake

_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_KEYS = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)


def _history(*tensors: torch.Tensor) -> Any:
    """Results keep their place in the autograd graph, which is searched for what the backward pass would read."""
    return sum(tensor.square().sum() for tensor in tensors)


def _layer(x: Any, initial: Any, weights: Any, *settings: Any) -> Any:
    bidirectional, batch_first = settings[-2:]
    states = [initial] if isinstance(initial, torch.Tensor) else initial
    history = _history(x, *states, *weights)
    steps_first = x.transpose(0, 1) if batch_first else x
    y = x.new_zeros(*steps_first.shape[:2], states[0].shape[2] * (2 if bidirectional else 1)) + history
    return y.transpose(0, 1) if batch_first else y, *(x.new_zeros(state.shape) + history for state in states)


def _ctc_loss(log_probs: Any, *settings: Any) -> Any:
    reduction = settings[4] if len(settings) > 4 else 1
    return log_probs.new_zeros(() if reduction else log_probs.shape[1:-1]) + _history(log_probs)


def _for_fakes(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *args: (stand_in if is_fake(x) else original)(x, *args)


@contextlib.contextmanager
def whole_layers() -> Iterator[None]:
    aten = torch.ops.aten
    operators: dict[Any, Any] = {getattr(aten, name).input: _layer for name in _LAYERS}
    operators |= dict.fromkeys((aten.ctc_loss.Tensor, aten.ctc_loss.IntList), _ctc_loss)
    with contextlib.ExitStack() as undo:
        for operator, stand_in in operators.items():
            kernels = operator.py_kernels or {_KEYS[0]: functools.partial(operator._op_dk, _KEYS[0])}
            stand_ins = {key: _for_fakes(stand_in, kernels[key]) for key in _KEYS if key in kernels}
            undo.callback(operator._dispatch_cache.clear)
            undo.enter_context(mock.patch.dict(operator.py_kernels, stand_ins))
            operator._dispatch_cache.clear()
        yield
