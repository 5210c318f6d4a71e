"""A segment is prepared at its first call, and again for each new kind of arguments."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torchkiln.dynamo.segment import Segment
from torchkiln.dynamo.settings import Settings

Run = Callable[[Sequence[Any]], Sequence[Any]]


class PreparedOnDemand:
    """Dynamo uses one graph for all the modules of a class, so frozen weights are told apart by their identity."""

    def __init__(self, segment: Segment, settings: Settings) -> None:
        self.segment = segment
        self.settings = settings
        self.changing = [place for place in range(len(segment.inputs)) if place not in segment.frozen]
        self._is_frozen = [place not in self.changing for place in range(len(segment.inputs))]
        self._variants: dict[Hashable, tuple[Run, list[Any]]] = {}

    def kind_of(self, args: Sequence[Any]) -> Any:
        raise NotImplementedError

    def prepare(self, args: Sequence[Any], kind: Any) -> Run:
        raise NotImplementedError

    def run(self, *args: Any) -> list[Any]:
        key = (self.kind_of(args), *map(id, itertools.compress(args, self._is_frozen)))
        variants = self._variants
        if (variant := variants.get(key)) is None:
            watchers = [weakref.ref(args[place], lambda _: variants.pop(key, None)) for place in self.segment.frozen]
            variant = variants[key] = self.prepare(args, key[0]), watchers
        return self.segment.restore(variant[0](args))
