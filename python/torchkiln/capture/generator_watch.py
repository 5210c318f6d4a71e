"""Watches one trace for the uses of random generators that leave nothing behind to compare."""

import contextlib
import random
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch

from torchkiln._torch_internals import DisableTorchFunction, disable_current_modes
from torchkiln.capture.diagnosis import Line, advice, present_line
from torchkiln.errors import CaptureError

DRAW_WITH_TORCH = "Draw with torch.rand and choose with torch.where, or pass the numbers as an argument."
# They make generators for their own ends, or to copy one.
_BYSTANDERS = frozenset({"torch", "sympy", "numpy", *sys.stdlib_module_names})


def torch_state() -> bytes:
    with DisableTorchFunction(), disable_current_modes():
        return bytes(torch.default_generator.get_state().numpy())


@dataclass
class Suspicion:
    is_raised: bool = False


@contextlib.contextmanager
def watching_torchs_generator() -> Iterator[Suspicion]:
    """Whether it may have been set. A trace draws nothing, so only a run can tell whether that matters."""
    suspicion, before, spy = Suspicion(), torch_state(), mock.Mock(wraps=torch.default_generator)
    with mock.patch("torch.random.default_generator", spy):
        yield suspicion
    suspicion.is_raised = spy.set_state.called or spy.manual_seed.called or torch_state() != before


def _is_the_models_call(thread: threading.Thread) -> bool:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    caller = next(package for package in packages if package not in ("random", "secrets"))
    within = frames[: next((i for i, f in enumerate(frames) if "/torchkiln/capture/" in f.f_code.co_filename), 0)]
    is_importing = any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in within)
    return threading.current_thread() is thread and caller not in _BYSTANDERS and not is_importing


@contextlib.contextmanager
def refusing_entropy() -> Iterator[None]:
    """A generator that is made with no seed gives other numbers on each call."""
    thread, urandom, seed = threading.current_thread(), vars(random)["_urandom"], random.Random.seed
    unseeded: dict[Any, Line] = {}

    def noting_urandom(count: int) -> Any:
        if _is_the_models_call(thread):
            unseeded[object()] = present_line()
        return urandom(count)

    def noting_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        unseeded.pop(self, None)
        if a is None and _is_the_models_call(thread):
            unseeded[self] = present_line()
        seed(self, a, version)

    class Twister:
        """`RandomState` takes entropy even if it has a seed, which then replaces the `seed_seq`."""

        def __call__(self) -> np.random.MT19937:
            bits = np.random.MT19937(int.from_bytes(urandom(16), "little"))
            if _is_the_models_call(thread):
                unseeded[bits] = present_line()
            return bits

        def __instancecheck__(self, value: Any) -> bool:
            return isinstance(value, np.random.MT19937)

    with (
        mock.patch("random._urandom", noting_urandom),
        mock.patch("random.Random.seed", noting_seed),
        mock.patch("numpy.random.mtrand._MT19937", Twister(), create=True),
    ):
        yield
    for generator, line in unseeded.items():
        if getattr(generator, "_seed_seq", True) is not None:
            raise CaptureError(
                "The model uses a generator with no seed, which the program would do only once, at capture."
                + advice(DRAW_WITH_TORCH, line)
            )
