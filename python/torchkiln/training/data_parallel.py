"""Several processes that train one model on `torch.distributed`, each with its own share of every batch."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln import _arrays, _core
from torchkiln._cleanup import temporary_folder
from torchkiln._extras import need
from torchkiln.errors import BackendError, InputError

# Gradients travel in buckets of at least this size, since each exchange has a fixed cost.
_BUCKET_BYTES = 4 << 20


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


@contextlib.contextmanager
def _exchanging() -> Iterator[Any]:
    if (distributed := _process_group()) is None:
        raise BackendError("The process group that this trainer joined has been destroyed.")
    try:
        yield distributed
    except RuntimeError as error:
        raise BackendError(f"The exchange between processes failed; another may have stopped: {error}") from error


def _sum(array: Any) -> None:
    with _exchanging() as distributed:
        distributed.all_reduce(_arrays.to_torch(array))


class _GradientExchange:
    """Sends each bucket as soon as the backward pass has filled it. A bucket is a copy, so a step may still fail."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._filling: list[Any] = []
        self._sent: list[tuple[Any, Any, list[Any]]] = []

    def add(self, index: int, array: Any) -> None:
        if index == 0:
            self._filling, self._sent = [], []
        gradient = _arrays.to_torch(array).view(-1)
        if self._filling and self._filling[0].dtype != gradient.dtype:
            self._send()
        self._filling.append(gradient)
        if sum(each.nbytes for each in self._filling) >= _BUCKET_BYTES:
            self._send()

    def _send(self) -> None:
        gradients, self._filling = self._filling, []
        bucket = sys.modules["torch"].cat(gradients)
        with _exchanging() as distributed:
            self._sent.append((distributed.all_reduce(bucket, group=self._group, async_op=True), bucket, gradients))

    def finish(self, arrays: object) -> None:
        if self._filling:
            self._send()
        sent, self._sent = self._sent, []
        with _exchanging() as distributed:
            for work, bucket, gradients in sent:
                work.wait()
                for gradient, total in zip(gradients, bucket.split([len(each) for each in gradients]), strict=True):
                    sys.modules["torch"].div(total, distributed.get_world_size(), out=gradient)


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
    # In a group of their own, gradients neither hold up SyncBatchNorm's sums nor get out of order with them.
    exchange = _GradientExchange(distributed.new_group(backend="gloo"))
    trainer.set_exchange(exchange.finish, distributed.get_rank(), exchange.add, _sum)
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
        totals = np.array(numbers, np.float64)
        _sum(totals)
        return list(totals)

    @contextlib.contextmanager
    def first_file(self, path: Path) -> Iterator[Path | None]:
        """The first process's file, or None if that is missing or empty. The others get a copy: their machines may
        have none, or an older one."""
        size = int(self.total([path.stat().st_size if self.rank == 0 and path.exists() else 0])[0])
        if self.size == 1 or not size:
            yield path if size else None
            return
        contents = np.fromfile(path, np.uint8) if self.rank == 0 else np.empty(size, np.uint8)
        with _exchanging() as distributed:
            distributed.broadcast(_arrays.to_torch(contents), src=0)
        with temporary_folder() as folder:
            if self.rank > 0:
                contents.tofile(path := folder / path.name)
            del contents
            yield path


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
