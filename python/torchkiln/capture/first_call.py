"""A model whose first call sets it up, as when state starts as None. It is traced both before and after that call."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchkiln.capture import aliases
from torchkiln.capture.assignments import Effects
from torchkiln.capture.eager import EagerCall
from torchkiln.capture.recorder import Recorder, is_dense, preserving
from torchkiln.capture.snapshot import Snapshot, is_same


def _has_same_type(old: Any, new: torch.Tensor) -> bool:
    return is_dense(old) and (old.shape, old.dtype) == (new.shape, new.dtype)


class FirstCall:
    """What one call changes in the models, beyond the contents of their tensors."""

    def __init__(self, models: Sequence[torch.nn.Module], call: EagerCall) -> None:
        # The tensors that it makes, and for each the other places that then have its memory.
        self.made: dict[str, torch.Tensor] = {}
        self.sharing: dict[str, list[str]] = {}
        recorder = Recorder()
        with preserving(models, recorder) as preserved:
            before = preserved.snapshot
            call.run(call.arguments(), recorder)
            after = Snapshot(*models)
            sharing = aliases.overlapping({path: t for path, t in after.tensors.items() if is_dense(t)})
            preserved.restore_tensors()

            def settled(path: str, value: Any) -> Any:
                if not is_dense(value) or value is before.values.get(path):
                    return value
                if _has_same_type(before.values.get(path), value):
                    return before.values[path]
                if isinstance(value, torch.nn.Parameter):  # which no trace can make
                    return value
                self.made[path], self.sharing[path] = torch.zeros(value.shape, dtype=value.dtype), sharing[path]
                return self.made[path]

            after.substitute(settled)
            after = Snapshot(*models)
            self._values = {path: after.values.get(path) for path in before.changed_in(after)}
            self._switch = before.switch()

    @contextlib.contextmanager
    def taken(self, is_taken: bool) -> Iterator[None]:
        """Puts the models as they are after the call or before it, and then the other way."""
        self._switch(is_taken)
        try:
            yield
        finally:
            self._switch(not is_taken)

    def is_begun_by(self, effects: Effects) -> bool:
        return bool(effects.made or self._values.keys() & effects.others)

    def unexplained(self, effects: Effects, later: Effects, kept: set[str]) -> list[str]:
        """Where a method's first call leaves the models otherwise than this one does. `kept` must be state."""
        found = [path for path in effects.others if path not in self._values and path not in later.others]
        found += effects.written & self.made.keys()
        if self.is_begun_by(effects):
            found += kept - effects.made
            values = {path: value for path, value in self._values.items() if path not in self.made}
            found += [path for path, value in values.items() if not is_same(effects.outcomes.get(path, self), value)]
        return found
