"""`BatchNorm(momentum=None)`, which reads its counter as a Python number."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from torchkiln._torch_internals import BatchNorm, WithoutAutograd


def _averaging(norm: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """A momentum of 1 leaves the batch's own statistics in the buffers, whatever else a subclass does."""

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not (norm.training and norm.track_running_stats):
            return original(*args, **kwargs)
        buffers = norm.running_mean, norm.running_var
        earlier = [buffer.clone() for buffer in buffers]
        with mock.patch.object(norm, "momentum", 1.0):
            results = original(*args, **kwargs)
        with WithoutAutograd():  # to which a norm's own writes do not show either
            for buffer, old in zip(buffers, earlier, strict=True):
                buffer.copy_(old + (buffer - old) / norm.num_batches_tracked)
        return results

    return forward


@contextlib.contextmanager
def cumulative_averages(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for norm in model.modules():
            if isinstance(norm, BatchNorm) and norm.momentum is None and norm.num_batches_tracked is not None:
                undo.enter_context(mock.patch.object(norm, "forward", _averaging(norm, norm.forward)))
        yield
