"""Models by name: `torchvision:NAME`, `timm:NAME`, `hf:OWNER/NAME` and `file.py:Class`."""

import dataclasses
import os
from typing import Any

from torchkiln._extras import need
from torchkiln.example import Method
from torchkiln.models.named import NamedModel

_ZOOS = ("torchvision:", "timm:", "hf:")


def is_file(model: Any) -> bool:
    """Whether `model` stands for a .pt2 or .kiln file."""
    if not isinstance(model, str):
        return isinstance(model, os.PathLike)
    return not model.startswith(_ZOOS) and not model.rpartition(":")[0].endswith(".py")


def open_model(name: str) -> NamedModel:
    """The model in evaluation mode, with pretrained weights where they can be fetched."""
    need("torch", f"Loading '{name}'")
    from torchkiln.models import hub, source_file, zoos

    prefix, _, rest = name.partition(":")
    openers = {"torchvision": zoos.open_torchvision, "timm": zoos.open_timm, "hf": hub.open_hub_model}
    return openers[prefix](rest) if prefix in openers else source_file.open_class(name)


def open_with_example(name: str, given: Method) -> tuple[Any, Method]:
    """The model's own example stands in for whatever the caller left out."""
    named = open_model(name)
    if given.args is not None or given.kwargs is not None:
        return named.module, given
    example = named.require_example()
    if given.dynamic_shapes is not None:
        example = dataclasses.replace(example, dynamic_shapes=given.dynamic_shapes)
    return named.module, example


def open_for_training(name: str, given: Method, with_labels: bool) -> tuple[Any, Method]:
    """As above, in training mode. The model's own example gains class labels if a loss needs a target."""
    module, example = open_with_example(name, given)
    if with_labels and given.args is None and given.kwargs is None:
        torch = need("torch", f"Loading '{name}'")
        first = example.args[0]
        batch = torch.cat([first, first]) if len(first) == 1 else first  # BatchNorm cannot train on one value
        example = Method(
            (batch, *example.args[1:], torch.zeros(len(batch), dtype=torch.int64)), example.kwargs, given.dynamic_shapes
        )
    return module.train(), example
