"""A program keeps each piece of state in memory of its own. This finds where PyTorch's sharing would show."""

import collections
from collections.abc import Sequence

import torch

from torchkiln.capture.assignments import Effects
from torchkiln.capture.recorder import geometry
from torchkiln.errors import CaptureError


def _span(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + ((last + 1) * tensor.element_size() if tensor.numel() else 0))


def overlapping(tensors: dict[str, torch.Tensor]) -> dict[str, list[str]]:
    """For each place, the others that may share its memory."""
    spans = [(_span(t), path) for path, t in tensors.items() if type(t) in (torch.Tensor, torch.nn.Parameter)]
    found: dict[str, list[str]] = collections.defaultdict(list)
    unfinished: list[tuple[range, str]] = []
    for span, path in sorted((pair for pair in spans if pair[0]), key=lambda pair: pair[0].start):
        unfinished = [pair for pair in unfinished if pair[0].stop > span.start]
        for _, other in unfinished:
            found[path].append(other)
            found[other].append(path)
        unfinished.append((span, path))
    return found


def _leading_to(places: set[str], effects: Sequence[Effects]) -> set[str]:
    """These places, and those whose tensors may come to lie in them."""
    moves = {move for each in effects for move in each.moves}
    while more := {source for source, target in moves if target in places} - places:
        places = places | more
    return places


def parted_but_written(
    effects: Sequence[Effects], tensors: dict[str, torch.Tensor], kept: set[str], copied: set[str], trained: set[str]
) -> tuple[int, str, str] | None:
    """A method's index, a place that it assigns to, and another that would have to see a write to the same memory."""
    written = _leading_to(trained.union(*(each.written for each in effects)), effects)
    rebound = _leading_to({path for each in effects for path in each.rebound}, effects)
    sharing = overlapping(tensors)
    for index, each in enumerate(effects):
        assigned = kept & each.assigned.keys()
        groups = [group for group in each.aliased if group & (written | rebound)]
        for path in assigned & copied:
            group = {path, *sharing[path]}
            namesakes = {other for other in group if tensors[other] is tensors[path]}
            groups += [group] if group & written else [namesakes] if namesakes & rebound else []
        for group in groups:
            if group & assigned and len(group) > 1:
                return index, min(group & assigned), min(group - {min(group & assigned)})
    return None


def check_trained(tensors: dict[str, torch.Tensor], trained: set[str], used: set[str]) -> None:
    """Only a frozen tensor that is the whole of a parameter follows the parameter's updates."""
    sharing = overlapping(tensors)
    for path in sorted(trained):
        for other in used.intersection(sharing[path]):
            tensor, twin = tensors[path], tensors[other]
            is_whole = twin.data_ptr() == tensor.data_ptr() and geometry(twin) == geometry(tensor)
            if twin is not tensor and (other in trained or not is_whole):
                raise CaptureError(
                    f"The parameter '{path}' shares memory with '{other}', which would not follow its updates. "
                    "Use the one parameter in both places, or give each its own memory with clone()."
                )
