"""Which inputs `freeze` takes as constants, and whether they have changed since."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

_SAMPLE_BYTES = 64
_version_of = operator.attrgetter("_version")


def weight_places(graph: Any, inputs: Sequence[Any]) -> set[int]:
    """Of the parameters and buffers among the inputs of Dynamo's graph.

    Dynamo's own "static" inputs include any tensor whose address stays, such as a cache that each request refills.
    """

    def is_weight(node: Any, value: Any) -> bool:
        holder = getattr(getattr(node, "_dynamo_source", None), "base", None)
        is_registered = isinstance(value, torch.nn.Parameter) or getattr(holder, "member", None) == "_buffers"
        # A tensor made under inference_mode has no version counter to watch.
        return is_registered and isinstance(value, torch.Tensor) and not value.is_inference()

    pairs = zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return {place for place, (node, value) in enumerate(pairs) if is_weight(node, value)}


def _sample_of(tensor: Any) -> Any:
    """A view of a few bytes from its middle, which does not keep the tensor itself alive."""
    middle = (tensor.storage_offset() + tensor.numel() // 2) * tensor.itemsize
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return memory[middle : middle + min(_SAMPLE_BYTES, (tensor.numel() + 1) // 2 * tensor.itemsize)]


class Snapshot:
    """Fused optimisers and writes through `.data` move no version counter, so it samples the values too."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._versions = list(map(_version_of, tensors))
        self._addresses = list(map(torch.Tensor.data_ptr, tensors))
        self._samples = list(map(_sample_of, tensors))
        self._values = [sample.clone() for sample in self._samples]
        # One comparison for each device, since it is made on every call.
        groups = [[s for s in self._samples if s.device == device] for device in {t.device for t in tensors}]
        self._joined = [(group, torch.cat(group)) for group in groups]

    def changed(self, tensors: Sequence[Any]) -> list[int]:
        versions, addresses = list(map(_version_of, tensors)), list(map(torch.Tensor.data_ptr, tensors))
        is_in_place = versions == self._versions and addresses == self._addresses
        if is_in_place and all(torch.equal(torch.cat(group), values) for group, values in self._joined):
            return []
        return [
            index
            for index, sample in enumerate(self._samples)
            if (versions[index], addresses[index]) != (self._versions[index], self._addresses[index])
            or not torch.equal(sample, self._values[index])
        ]
