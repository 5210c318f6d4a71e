"""Models by name: `torchvision:NAME`, `timm:NAME`, `hf:OWNER/NAME` and `file.py:Class`."""

import os
import sys
from typing import Any

from torchkiln._extras import need
from torchkiln._stages import log
from torchkiln.errors import InputError
from torchkiln.example import Method
from torchkiln.models.named import NamedModel

_ZOOS = ("torchvision:", "timm:", "hf:")


def is_file(model: Any) -> bool:
    """Whether `model` stands for a .pt2 or .kiln file."""
    if not isinstance(model, str):
        return isinstance(model, os.PathLike)
    return not model.startswith(_ZOOS) and not model.rpartition(":")[0].endswith(".py")


def is_transformer(model: Any) -> bool:
    """Whether it is a module from the `transformers` library."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def check_task(model: Any, task: str | None) -> None:
    if task is not None and not (isinstance(model, str) and model.startswith("hf:")):
        raise InputError("A task chooses the class of a model named hf:OWNER/NAME, and applies to no other.")


def open_model(name: str, task: str | None = None, pretrained: bool = True) -> NamedModel:
    """The model in evaluation mode, with pretrained weights where they can be fetched.

    Without `pretrained`, a torchvision or timm model gets seeded weights at once.
    """
    need("torch", f"Loading '{name}'")
    from torchkiln.models import hub, source_file, zoos

    check_task(name, task)
    prefix, _, rest = name.partition(":")
    if prefix == "hf":
        return hub.open_hub_model(rest, task)
    openers = {"torchvision": zoos.open_torchvision, "timm": zoos.open_timm}
    return openers[prefix](rest, pretrained) if prefix in openers else source_file.open_class(name)


def describe(model: Any, task: str | None = None) -> NamedModel:
    """`model` is a name, or a module from `transformers`."""
    if isinstance(model, str):
        named = open_model(model, task)
    else:
        from torchkiln.models import hub

        named = hub.describe_transformer("The model", model)
    if named.summary:
        log.info("%s", named.summary)
    return named


def open_with_example(name: str, given: Method) -> tuple[Any, Method]:
    named = describe(name)
    return named.module, named.example_or(given)


def _with_own_labels(named: NamedModel, labels: Any, like: str) -> Method:
    example = named.require_example()
    sizes = {axis: size for axis, size in example.dynamic_shapes[like].items() if axis < labels.dim()}
    return Method(
        example.args, {**(example.kwargs or {}), "labels": labels}, example.dynamic_shapes | {"labels": sizes}
    )


def open_for_training(name: str, given: Method, with_labels: bool) -> tuple[Any, Method]:
    """As above, in training mode. The model's own example gains labels: as a loss's target, or for its own loss."""
    named = describe(name)
    example = named.example_or(given)
    if with_labels and given.args is None and given.kwargs is None:
        torch = need("torch", f"Loading '{name}'")
        first, shapes = example.args[0], given.dynamic_shapes
        batch = torch.cat([first, first]) if len(first) == 1 else first  # BatchNorm cannot train on one value
        if shapes is None and named.labels and not first.is_floating_point():
            shapes = example.dynamic_shapes | {"target": {0: example.dynamic_shapes[named.labels[1]][0]}}
        example = Method((batch, *example.args[1:], torch.zeros(len(batch), dtype=torch.int64)), example.kwargs, shapes)
    elif named.labels and example is named.example:
        example = _with_own_labels(named, *named.labels)
    return named.module.train(), example
