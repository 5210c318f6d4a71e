"""A model in another runtime, as `generate` calls it."""

import abc
import threading
from collections.abc import Mapping, Sequence

from torchkiln import _core
from torchkiln._arrays import Array


class ExternalProgram(abc.ABC):
    def __init__(self, methods: Sequence[_core.MethodSpec], metadata: Mapping[str, str], has_state: bool) -> None:
        self.methods = methods
        self.metadata = dict(metadata)
        self.has_state = has_state
        # It tells `generate` that someone else has used the cache between two steps.
        self.call_count = 0
        self.generation_lock = threading.RLock()

    @abc.abstractmethod
    def run(self, method: str, inputs: list[Array]) -> list[Array]:
        """Takes and gives a dense array for each tensor, and counts the call."""

    @abc.abstractmethod
    def reset_state(self) -> None:
        """Goes back to the state that the file was written with."""
