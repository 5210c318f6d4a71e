"""Where the time of a call went."""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln import _core
from torchkiln._files import replacing

# Of modules within modules, in a trace.
_DEEPEST = 64


@dataclass(frozen=True)
class ProfileStep:
    """One step of a call. The kernel "reference" marks one that ran on plain loops.

    `module` is a name from `named_modules()`, which is empty for the model's own code, the loss and the optimiser.
    A step that fuses several modules has the name of the main one.
    """

    module: str
    operators: str
    kernel: str
    shape: tuple[int, ...]
    flops: float
    seconds: float

    @property
    def gflops(self) -> float:
        """By the operator's definition, so Winograd can appear to beat the hardware's peak."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


class Profile(list[ProfileStep]):
    """The steps of one call, in the order in which they ran. A step in a loop appears once, for all its rounds."""

    @property
    def seconds(self) -> float:
        """Of all the steps together."""
        return sum(step.seconds for step in self)

    def layers(self, rename: Callable[[str], str] = str) -> list[ProfileStep]:
        """A row for each module, the slowest first. It has the operators, kernel and shape of its slowest step.

        Args:
            rename: Gives the row for a module's name. `lambda name: name.split(".")[0]` sums up by outermost module.
        """
        groups: dict[str, Profile] = {}
        for step in sorted(self, key=lambda step: -step.seconds):
            groups.setdefault(rename(step.module), Profile()).append(step)
        rows = (
            ProfileStep(name, s[0].operators, s[0].kernel, s[0].shape, sum(step.flops for step in s), s.seconds)
            for name, s in groups.items()
        )
        return sorted(rows, key=lambda row: -row.seconds)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes Chrome trace JSON, for Perfetto. The steps lie end to end, under the modules that hold them."""
        events = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "Kiln"}}, *_events(self, 0, 0)]
        with replacing(Path(path)) as file:
            file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode() + b"\n")


def _nanoseconds(step: ProfileStep) -> int:
    """Whole, so that no rounding makes a step outlast its module."""
    return max(round(1e9 * step.seconds), 1)


def _event(name: str, category: str, start: int, length: int) -> dict[str, Any]:
    return {"ph": "X", "name": name, "cat": category, "pid": 1, "tid": 1, "ts": start / 1e3, "dur": length / 1e3}


def _events(steps: Sequence[ProfileStep], depth: int, start: int) -> Iterator[dict[str, Any]]:
    """For steps whose modules share their first `depth` names. A parent comes before its children."""

    def child(step: ProfileStep) -> str | None:
        names = step.module.split(".", _DEEPEST) if step.module else []
        return ".".join(names[: depth + 1]) if len(names) > depth else None

    for name, group in itertools.groupby(steps, child):
        members = list(group)
        if name is not None:
            length = sum(map(_nanoseconds, members))
            yield _event(name, "module", start, length)
            yield from _events(members, depth + 1, start)
            start += length
            continue
        for step in members:
            facts = {"module": step.module, "kernel": step.kernel, "shape": step.shape, "GFLOP/s": step.gflops}
            yield _event(step.operators, "step", start, _nanoseconds(step)) | {"args": facts}
            start += _nanoseconds(step)


def profile_of(steps: list[_core.ProfileStep]) -> Profile:
    return Profile(ProfileStep(s.module, s.operators, s.kernel, tuple(s.shape), s.flops, s.seconds) for s in steps)
