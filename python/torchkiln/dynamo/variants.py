"""A segment is prepared at its first call, and again for each new kind of arguments."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from torchkiln.dynamo.segment import Segment
from torchkiln.dynamo.settings import Settings

Run = Callable[[Sequence[Any]], Sequence[Any]]


class PreparedOnDemand(torch.nn.Module):
    """Dynamo uses one graph for all the modules of a class, so frozen weights are told apart by their identity."""

    def __init__(self, segment: Segment, settings: Settings) -> None:
        super().__init__()
        self.segment = segment
        self.settings = settings
        self.changing = [place for place in range(len(segment.inputs)) if place not in segment.frozen]
        self._variants: dict[Hashable, tuple[Run, list[Any]]] = {}

    def kind_of(self, args: Sequence[Any]) -> Any:
        raise NotImplementedError

    def prepare(self, args: Sequence[Any], kind: Any) -> Run:
        raise NotImplementedError

    def forward(self, *args: Any) -> list[Any]:
        weights = [args[place] for place in self.segment.frozen]
        key = (self.kind_of(args), *map(id, weights))
        if key not in self._variants:
            variants = self._variants
            watchers = [weakref.ref(weight, lambda _: variants.pop(key, None)) for weight in weights]
            variants[key] = self.prepare(args, key[0]), watchers
        return self.segment.restore(self._variants[key][0](args))
