"""A segment is prepared at its first call, and again for new kinds of arguments or changed constants."""

import abc
import collections
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torchkiln._stages import log
from torchkiln.dynamo.freezing import Snapshot
from torchkiln.dynamo.segment import Segment
from torchkiln.dynamo.settings import Settings

Run = Callable[[Sequence[Any]], Sequence[Any]]

# A frozen tensor that twice changes within so few calls is state: compiling again would cost more than it saves.
_FEW_CALLS = 8


@dataclass
class _Variant:
    run: Run
    snapshot: Snapshot
    watchers: list[Any]
    calls: int = 0


class PreparedOnDemand(abc.ABC):
    """Dynamo uses one graph for all the modules of a class, so frozen weights are told apart by their identity."""

    def __init__(self, segment: Segment, settings: Settings) -> None:
        self.segment = segment
        self.settings = settings
        self._early_changes: collections.Counter[int] = collections.Counter()
        self._freeze(segment.frozen)

    @abc.abstractmethod
    def kind_of(self, args: Sequence[Any]) -> Any:
        """Arguments of one kind share what is prepared."""

    @abc.abstractmethod
    def prepare(self, args: Sequence[Any], kind: Any) -> Run:
        """The frozen arguments are constants to it."""

    def _freeze(self, places: list[int]) -> None:
        self.frozen = places
        self.changing = [place for place in range(len(self.segment.inputs)) if place not in places]
        self._is_frozen = [place in places for place in range(len(self.segment.inputs))]
        self._variants: dict[Hashable, _Variant] = {}

    def _key_of(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return self.kind_of(args), *map(id, itertools.compress(args, self._is_frozen))

    def _discard(self, key: Hashable, changed: Sequence[int]) -> None:
        if (variant := self._variants.pop(key, None)) and variant.calls < _FEW_CALLS:
            self._early_changes.update(changed)

    def _add(self, args: Sequence[Any]) -> _Variant:
        if (steady := [place for place in self.frozen if self._early_changes[place] < 2]) != self.frozen:
            log.info("%d frozen tensors keep changing, so each call now reads them.", len(self.frozen) - len(steady))
            self._freeze(steady)
        key = self._key_of(args)

        def watcher(place: int) -> Any:
            return weakref.ref(args[place], lambda _: self._discard(key, [place]))

        snapshot = Snapshot([args[place] for place in self.frozen])
        variant = self._variants[key] = _Variant(self.prepare(args, key[0]), snapshot, list(map(watcher, self.frozen)))
        return variant

    def run(self, *args: Any) -> list[Any]:
        variant = self._variants.get(key := self._key_of(args))
        if variant and self.frozen and (changed := variant.snapshot.changed([args[place] for place in self.frozen])):
            self._discard(key, [self.frozen[index] for index in changed])
            variant = None
        variant = variant or self._add(args)
        variant.calls += 1
        return self.segment.restore(variant.run(args))
