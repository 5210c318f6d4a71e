"""Lets a recurrent layer be captured with a dynamic length.

PyTorch finds such a layer's shapes by running it step by step on fake tensors, which is slow and fixes the length.
The graph records only the layer as a whole, so anything with the same shapes and strides can stand in.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from torchkiln._torch_internals import DispatchKey, is_fake
from torchkiln.capture.diagnosis import present_line
from torchkiln.errors import CaptureError

_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_KEYS = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)


def _refuse_gradient(_: Any) -> None:
    raise CaptureError(
        f"The model takes a gradient through a recurrent layer, which cannot be captured.{present_line()}\n"
        "  Fix: Write the layer as a loop over its cell, such as nn.LSTMCell."
    )


def _shapes_only(original: Callable[..., Any]) -> Callable[..., Any]:
    def layer(x: Any, initial: Any, weights: Any, *settings: Any) -> Any:
        if not is_fake(x):
            return original(x, initial, weights, *settings)
        bidirectional, batch_first = settings[-2:]
        states = [initial] if isinstance(initial, torch.Tensor) else initial
        # The results keep their place in the autograd graph, which is searched for custom backward functions.
        history: Any = sum(tensor.sum() for tensor in (x, *states, *weights))
        if history.grad_fn is not None:
            history.grad_fn.register_prehook(_refuse_gradient)
        steps_first = x.transpose(0, 1) if batch_first else x
        y = x.new_zeros(*steps_first.shape[:2], states[0].shape[2] * (2 if bidirectional else 1)) + history
        return y.transpose(0, 1) if batch_first else y, *(x.new_zeros(state.shape) + history for state in states)

    return layer


@contextlib.contextmanager
def whole_recurrent_layers() -> Iterator[None]:
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"The tensor attributes? (\S+\._flat_weights\[\d+\],? )+w")  # only a cache
        for operator in (getattr(torch.ops.aten, name).input for name in _LAYERS):
            stand_ins = {key: _shapes_only(operator.py_kernels[key]) for key in _KEYS if key in operator.py_kernels}
            undo.callback(operator._dispatch_cache.clear)
            undo.enter_context(mock.patch.dict(operator.py_kernels, stand_ins))
            operator._dispatch_cache.clear()
        yield
