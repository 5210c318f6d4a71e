"""Leaves a mark in a trace where each activation checkpoint starts and ends, of either kind."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils import checkpoint as library

from torchkiln._torch_internals import pytree


def _mark(is_recomputed: bool) -> None:
    """Export keeps a message in its place among the operators, and the importer knows these two."""
    torch.ops.aten._print.default("kiln:recompute" if is_recomputed else "kiln:keep")


def _as_reentrant(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    """The older kind differs only in following no gradient through a container, nor any if no argument has one."""
    if not any(isinstance(value, torch.Tensor) and value.requires_grad for value in args):
        with torch.no_grad():
            return function(*args)

    def unless_nested(value: Any) -> Any:
        return value if torch.is_tensor(value) else pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, value)

    results = library.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)
    return tuple(map(unless_nested, results)) if isinstance(results, tuple) else unless_nested(results)


@contextlib.contextmanager
def marking_checkpoints() -> Iterator[None]:
    thread, depth = threading.current_thread(), 0
    reentrant = library.CheckpointFunction.apply

    class Marking(library._checkpoint_hook):
        def __enter__(self) -> None:
            self._move(1)
            super().__enter__()

        def __exit__(self, *error: object) -> None:
            super().__exit__(*error)
            self._move(-1)

        def _move(self, levels: int) -> None:
            nonlocal depth
            if threading.current_thread() is thread:
                depth += levels
                _mark(depth > 0)

    def apply(*args: Any) -> Any:
        return (_as_reentrant if threading.current_thread() is thread else reentrant)(*args)

    with (
        mock.patch.object(library, "_checkpoint_hook", Marking),
        mock.patch.object(library.CheckpointFunction, "apply", apply),
        library.set_checkpoint_early_stop(False),  # it stops by an exception, which loses tracing its place
    ):
        yield
