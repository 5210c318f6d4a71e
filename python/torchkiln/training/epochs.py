"""Passes over a data set. The order of the samples depends only on the seed and the epoch, so a run can resume."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchkiln._arrays import Array
from torchkiln.errors import Error
from torchkiln.training.data_parallel import ProcessGroup
from torchkiln.training.progress import Progress, silent
from torchkiln.training.trainer import Trainer

# A long epoch also saves on the way.
_SECONDS_BETWEEN_SAVES = 300


@dataclass
class Samples:
    # From indices to a step's positional and keyword arguments.
    arguments: Callable[[Array], tuple[tuple[Any, ...], dict[str, Array]]]
    labels: Array

    @classmethod
    def of_pairs(cls, read: Callable[[Array], Array], labels: Array) -> "Samples":
        return cls(lambda indices: ((read(indices), labels[indices]), {}), labels)

    def results(self, method: Callable[..., object], indices: Array) -> tuple[Array, ...]:
        args, kwargs = self.arguments(indices)
        return _flat(method(*args, **kwargs))


@dataclass
class Score:
    loss: float = 0.0
    right: float = 0.0
    count: float = 0.0

    def add(self, results: tuple[Array, ...], labels: Array) -> None:
        """A model that works out its own loss need not say what it predicts."""
        self.loss += float(results[0].item()) * len(labels)
        self.count += len(labels)
        second = results[1] if len(results) > 1 else np.empty(0)
        guesses = second.argmax(1) if second.ndim == 2 and second.dtype.kind == "f" else second
        self.right += float((guesses[: len(labels)] == labels).sum()) if len(guesses) >= len(labels) else math.nan

    def __str__(self) -> str:
        accuracy = "" if math.isnan(self.right) else f", accuracy {self.right / max(self.count, 1):.2%}"
        return f"loss {self.loss / max(self.count, 1):.4f}{accuracy}"


def _flat(results: object) -> tuple[Array, ...]:
    values = results.values() if hasattr(results, "values") else results
    return (values,) if isinstance(values, np.ndarray) else tuple(values)  # type: ignore[arg-type]


@dataclass
class Epochs:
    trainer: Trainer
    processes: ProcessGroup
    batch_size: int
    # Whether the trainer takes only one batch size.
    is_fixed: bool
    seed: int
    progress: Progress = silent

    def _batches(self, count: int, epoch: int) -> Iterator[Array]:
        order = np.random.default_rng([self.seed, epoch]).permutation(count)
        starts = list(range(0, count, self.batch_size))
        # BatchNorm cannot train on one sample, so a remainder that small joins the batch before it.
        if not self.is_fixed and len(starts) > 1 and count - starts[-1] < 2 * self.processes.size <= self.batch_size:
            starts.pop()
        for batch in np.split(order, starts[1:]):
            if len(batch) >= (self.batch_size if self.is_fixed else self.processes.size):
                yield batch

    def train(self, samples: Samples, epoch: int, seen: int, label: str, save: Callable[[int], None]) -> Score:
        """Skips the first `seen` samples. Calls `save` now and then with the count so far."""
        score, done, saved = Score(), 0, time.monotonic()
        with self.progress(label, len(samples.labels)) as advance:
            for batch in self._batches(len(samples.labels), epoch):
                done += len(batch)
                if done > seen:
                    # Equal shares make the mean of the processes' gradients that of the batch.
                    own = batch[self.processes.rank :: self.processes.size][: len(batch) // self.processes.size]
                    score.add(samples.results(self.trainer.step, own), samples.labels[own])
                if not math.isfinite(score.loss):
                    raise Error(f"The loss became {score.loss} in epoch {epoch + 1}. Try a lower --lr.")
                advance(len(batch), str(score))
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    save(done)
                    saved = time.monotonic()
        return Score(*self.processes.total([score.loss, score.right, score.count]))

    def validate(self, samples: Samples) -> Score:
        score, size = Score(), self.batch_size // self.processes.size
        own = np.arange(len(samples.labels))[self.processes.rank :: self.processes.size]
        with self.progress("Validating", len(own)) as advance:
            for start in range(0, len(own), size):
                batch = own[start : start + size]
                filled = np.resize(batch, size) if self.is_fixed else batch
                score.add(samples.results(self.trainer.evaluate, filled), samples.labels[batch])
                advance(len(batch), str(score))
        return Score(*self.processes.total([score.loss, score.right, score.count]))
