"""`SyncBatchNorm` for a trainer. PyTorch's own shares statistics only between GPUs."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from torchkiln.capture.eager import one_at_a_time
from torchkiln.errors import UnsupportedError

# The sum over a trainer's processes. In PyTorch it stands for a process that is alone.
torch.library.define("kiln::all_reduce", "(Tensor self) -> Tensor")
torch.library.impl("kiln::all_reduce", "CompositeExplicitAutograd", torch.clone)


def _shared_statistics(x: Any) -> tuple[Any, Any, Any]:
    """The count, mean and variance of each channel. In float64, one exchange of sums loses nothing to cancellation."""
    variance, mean = (each.double() for each in torch.var_mean(x, [0, *range(2, x.dim())], correction=0))
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean * mean])
    count, total, squares = torch.ops.kiln.all_reduce(moments * (x.numel() // x.shape[1]))
    mean = total / count
    return count, mean, (squares / count - mean * mean).clamp_min(0)


def _forward(norm: Any, input: Any) -> Any:
    if not (norm.training and torch.compiler.is_exporting()):
        return super(torch.nn.SyncBatchNorm, norm).forward(input)
    if norm.process_group is not None and norm.process_group is not torch.distributed.group.WORLD:
        raise UnsupportedError("A SyncBatchNorm has a process_group, but a trainer shares statistics among all.")
    norm._check_input_dim(input)
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    count, mean, variance = _shared_statistics(x)
    if norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked.add_(1)
            share = 1 / norm.num_batches_tracked.double() if norm.momentum is None else norm.momentum
            for running, seen in ((norm.running_mean, mean), (norm.running_var, variance * count / (count - 1))):
                running.copy_(running + share * (seen - running))
    shape = (-1, *(1,) * (x.dim() - 2))
    scale = torch.rsqrt(variance + norm.eps).to(x.dtype)
    y = (x - mean.to(x.dtype).view(shape)) * (scale if norm.weight is None else scale * norm.weight).view(shape)
    return (y if norm.bias is None else y + norm.bias.view(shape)).to(input.dtype)


@contextlib.contextmanager
def sync_batch_norm_stand_in() -> Iterator[None]:
    """A trace shares the statistics, and an eager call is plain BatchNorm."""
    with one_at_a_time, mock.patch.object(torch.nn.SyncBatchNorm, "forward", _forward):
        yield
