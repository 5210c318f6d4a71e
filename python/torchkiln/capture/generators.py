"""Refuses the uses of random generators that a trace would run once and then forget."""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchkiln.capture.diagnosis import Change, advice
from torchkiln.capture.eager import EagerCall
from torchkiln.capture.generator_watch import DRAW_WITH_TORCH, torch_state
from torchkiln.capture.snapshot import hidden_state
from torchkiln.errors import CaptureError

_SHARED = {"Python's random": random._inst, "NumPy's random": np.random.mtrand._rand}
_DRAW_ONCE = (
    "Draw fixed numbers once, into a buffer, and keep a draw that is needed twice in a variable. "
    "seed= seeds the program."
)


class SharedGenerators:
    """The state of Python's, NumPy's and PyTorch's own generators before a capture."""

    def __init__(self) -> None:
        self._before: dict[str, Any] = {name: hidden_state(generator) for name, generator in _SHARED.items()}
        self._torchs = torch.get_rng_state()

    def check_torchs(self, call: EagerCall) -> None:
        """Its draws are operators, which the graph has. Any other change to it is refused."""

        def first_change() -> Change | None:
            with torch.random.fork_rng(devices=[]):
                torch.rand(1)  # or a seed might give the state that it has already
                return call.first_change(torch_state)

        if change := _own_change(first_change):
            torch.set_rng_state(self._torchs)
            raise CaptureError(
                f"{call.name}() seeds PyTorch's generator or sets its state, but a program does not draw from it."
                + advice(_DRAW_ONCE, change.line)
            )

    def check(self, calls: Sequence[EagerCall]) -> None:
        for name, (state, put_back) in self._before.items():
            probe = _probe_of(_SHARED[name])
            for call in calls if probe() != (state,) else ():
                if change := _own_change(functools.partial(call.first_change, probe)):
                    put_back()
                    raise CaptureError(
                        f"{call.name}() draws from {name}, which the program would do only once, at capture."
                        + advice(DRAW_WITH_TORCH, change.line)
                    )


def _own_change(first_change: Callable[[], Change | None]) -> Change | None:
    """Another thread may be drawing, but not each time at the very same point of this one's run."""
    change = first_change()
    return change if change and all(first_change() == change for _ in range(3)) else None


def _probe_of(generator: Any) -> Callable[[], Any]:
    return lambda: (hidden_state(generator) or ())[:1]
