"""What decides the backward pass and leaves no mark in a trace: inference mode, and activation checkpoints."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch

from torchkiln._torch_internals import CheckpointHook, set_grad_enabled


class _NoGradients(torch.overrides.TorchFunctionMode):
    """Within inference mode, `enable_grad` records nothing either."""

    def __init__(self, modes: list[bool]) -> None:
        super().__init__()
        self._modes = modes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is set_grad_enabled and self._modes[-1]:
            args = (False,)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def inference_mode_as_no_grad() -> Iterator[None]:
    thread, enter, leave = threading.current_thread(), torch.inference_mode.__enter__, torch.inference_mode.__exit__
    modes: list[bool] = []

    @contextlib.contextmanager
    def region(mode: bool) -> Iterator[None]:
        was_enabled = torch.is_grad_enabled()
        modes.append(mode)
        try:
            torch.set_grad_enabled(not mode)
            with _NoGradients(modes):
                yield
        finally:
            modes.pop()
            torch.set_grad_enabled(was_enabled)

    def enter_region(self: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_torchs = caller.startswith("torch.") and caller != "torch.utils._contextlib"  # which has the decorator
        if is_torchs or threading.current_thread() is not thread:
            return enter(self)
        self.kiln_region = region(self.mode)
        return self.kiln_region.__enter__()

    def leave_region(self: Any, *error: Any) -> Any:
        if (entered := vars(self).pop("kiln_region", None)) is None:
            return leave(self, *error)
        return entered.__exit__(None, None, None)

    with mock.patch.multiple(torch.inference_mode, __enter__=enter_region, __exit__=leave_region):
        yield


@contextlib.contextmanager
def noting_recomputed(marks: Callable[[], Mapping[str, Any]]) -> Iterator[set[str]]:
    """The places whose marks change within a checkpoint that the backward pass would run again."""
    thread, changed = threading.current_thread(), set[str]()

    class Noting(CheckpointHook):
        def __init__(self, frame: Any) -> None:
            super().__init__(frame)
            self._saved = frame.weak_holders
            self._before = marks() if threading.current_thread() is thread else {}

        def __exit__(self, *error: object) -> None:
            super().__exit__(*error)
            if self._before and self._saved:
                changed.update(path for path, mark in marks().items() if mark != self._before[path])

    with mock.patch("torch.utils.checkpoint._checkpoint_hook", Noting):
        yield changed
