"""Many tensors or operators in a few lines."""

import collections
import re
from collections.abc import Mapping, Sequence

from torchkiln.specs import TensorSpec

_MOST_LINES = 8
_NUMBER = re.compile(r"\d+")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in collections.Counter(counts).most_common()) or "none"


def _line(pattern: str, members: Sequence[TensorSpec]) -> str:
    first = members[0]
    if len(members) == 1:
        return str(first)
    if all((spec.dtype, spec.shape) == (first.dtype, first.shape) for spec in members):
        return f"{TensorSpec(pattern, first.dtype, first.shape)}, {len(members)} of them"
    return f"{pattern}: {len(members)} of differing types or shapes"


def tensor_lines(specs: Sequence[TensorSpec]) -> list[str]:
    """Where there are many, those whose names differ only in their numbers share a line."""
    if len(specs) <= _MOST_LINES:
        return list(map(str, specs))
    groups = collections.defaultdict(list)
    for spec in specs:
        groups[_NUMBER.sub("*", spec.name)].append(spec)
    shown = list(groups.items())[:_MOST_LINES]
    rest = len(specs) - sum(len(members) for _, members in shown)
    return [_line(*group) for group in shown] + [f"and {rest} more, which --json lists"] * bool(rest)
