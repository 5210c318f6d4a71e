"""Refuses the uses of random generators that a trace would run once and then forget."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch

from torchkiln.capture.diagnosis import present_line
from torchkiln.capture.eager import EagerCall
from torchkiln.capture.snapshot import hidden_state
from torchkiln.errors import CaptureError

_SHARED = {"Python's random": random._inst, "NumPy's random": np.random.mtrand._rand}


@contextlib.contextmanager
def refusing_seeds() -> Iterator[None]:
    thread, original = threading.current_thread(), torch.manual_seed

    def manual_seed(seed: int) -> Any:
        if threading.current_thread() is not thread:
            return original(seed)
        raise CaptureError(
            f"The model seeds PyTorch's generator, which a program does not draw from.{present_line()}\n"
            "  Fix: Draw such fixed numbers once, into a buffer, or seed the program with seed=."
        )

    with mock.patch("torch.manual_seed", manual_seed), mock.patch("torch.random.manual_seed", manual_seed):
        yield


class SharedGenerators:
    """The state of Python's and NumPy's own generators before a capture."""

    def __init__(self) -> None:
        self._before: dict[str, Any] = {name: hidden_state(generator) for name, generator in _SHARED.items()}

    def check(self, calls: Sequence[EagerCall]) -> None:
        for name, (state, put_back) in self._before.items():
            probe = _probe_of(_SHARED[name])
            for call in calls if probe() != (state,) else ():
                # Another thread may be drawing, but not each time at the very same point of this one's run.
                changes = {call.first_change(probe) for _ in range(4)}
                if len(changes) == 1 and (change := changes.pop()):
                    put_back()
                    raise CaptureError(
                        f"{call.name}() draws from {name}, which the program would do only once, at capture."
                        f"{change.line}\n"
                        "  Fix: Draw with torch.rand and choose with torch.where, or pass the numbers as an argument."
                    )


def _probe_of(generator: Any) -> Callable[[], Any]:
    return lambda: (hidden_state(generator) or ())[:1]
