"""Several processes that train one model on `torch.distributed`, each with its own share of every batch."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchkiln import _arrays, _core
from torchkiln._extras import need
from torchkiln.errors import BackendError, InputError

# Smaller tensors travel together, since each exchange has a fixed cost.
_BUCKET_ELEMENTS = 1 << 18


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def _average(arrays: Any) -> None:
    torch, distributed = sys.modules["torch"], _process_group()
    if distributed is None:
        raise BackendError("The process group that this trainer joined has been destroyed.")
    tensors = [_arrays.to_torch(array).view(-1) for array in arrays]
    bucketed = [tensor.numel() < _BUCKET_ELEMENTS and tensor.dtype is torch.float32 for tensor in tensors]
    small = [tensor for tensor, is_small in zip(tensors, bucketed, strict=True) if is_small]
    bucket = torch.cat(small) if small else torch.zeros(1)
    try:
        for tensor in [bucket, *(tensor for tensor, is_small in zip(tensors, bucketed, strict=True) if not is_small)]:
            distributed.all_reduce(tensor)
            tensor /= distributed.get_world_size()
    except RuntimeError as error:
        raise BackendError(f"The exchange of gradients failed; another process may have stopped: {error}") from error
    for tensor, part in zip(small, bucket.split([tensor.numel() for tensor in small]) if small else (), strict=True):
        tensor.copy_(part)


def join(trainer: _core.Trainer, wanted: bool | None) -> None:
    """With `wanted` None, joins whenever there is a process group of several. All start from the first's weights."""
    distributed = _process_group()
    if wanted and distributed is None:
        raise InputError("data_parallel=True needs torch.distributed.init_process_group('gloo') first.")
    if wanted is False or distributed is None or distributed.get_world_size() == 1:
        return
    weights = trainer.state_dict()
    for array in weights.values():
        distributed.broadcast(sys.modules["torch"].from_numpy(array.reshape(-1).view("uint8")), src=0)
    trainer.set_exchange(_average, distributed.get_rank())
    trainer.load_state_dict(weights)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among those that `torchrun` started, and its share of the machine's cores."""

    rank: int = 0
    size: int = 1
    threads: int | None = None

    def total(self, numbers: list[float]) -> list[float]:
        if self.size == 1:
            return numbers
        means = np.array(numbers)
        _average([means])
        return list(means * self.size)


@contextlib.contextmanager
def launched_group() -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield ProcessGroup()
        return
    distributed = need("torch.distributed", "Training under torchrun")
    distributed.init_process_group("gloo")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)
    try:
        yield ProcessGroup(
            distributed.get_rank(), distributed.get_world_size(), None if "KILN_THREADS" in os.environ else share
        )
    finally:
        distributed.destroy_process_group()
