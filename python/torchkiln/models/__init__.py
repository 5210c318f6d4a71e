"""Models by name: `torchvision:NAME`, `timm:NAME`, `hf:OWNER/NAME[@REVISION]` and `file.py:Class`."""

import os
import sys
from typing import Any

from torchkiln._extras import is_transformer, need
from torchkiln._stages import log
from torchkiln.errors import InputError
from torchkiln.example import Method
from torchkiln.models.named import SEEDED, NamedModel

_ZOOS = ("torchvision:", "timm:", "hf:")
_NARROW = ("bf16", "int8", "int4")


def is_file(model: Any) -> bool:
    """Whether `model` stands for a .pt2 or .kiln file."""
    if not isinstance(model, str):
        return isinstance(model, os.PathLike)
    return not model.startswith(_ZOOS) and not model.rpartition(":")[0].endswith(".py")


def check_task(model: Any, task: str | None) -> None:
    if task is not None and not (isinstance(model, str) and model.startswith("hf:")):
        raise InputError("A task chooses the class of a model named hf:OWNER/NAME, and applies to no other.")


def check_seeded(model: str, seeded: bool) -> None:
    if seeded and not model.startswith(_ZOOS):
        raise InputError(f"--seeded applies to torchvision:, timm: and hf: models, and '{model}' has its own weights.")


def open_model(
    name: str, task: str | None = None, pretrained: bool = True, to_train: bool = False, precision: str = "fp32"
) -> NamedModel:
    """The model in evaluation mode.

    Without `pretrained`, a published model gets seeded weights and metadata that says so. Only a model `to_train` may
    have a head that its checkpoint lacks. One that is bound for a narrow `precision` keeps 16-bit weights as they are.
    """
    need("torch", f"Loading '{name}'")
    from torchkiln.models import hub_loading, source_file, zoos

    check_task(name, task)
    if not name.startswith(_ZOOS):
        return source_file.open_class(name)
    prefix, _, rest = name.partition(":")
    if prefix == "hf":
        named = hub_loading.open_hub_model(rest, task, pretrained, to_train, precision in _NARROW)
    else:
        named = (zoos.open_timm if prefix == "timm" else zoos.open_torchvision)(rest, pretrained)
    if not pretrained:
        named.metadata |= SEEDED
    return named


def describe(model: Any, task: str | None = None, to_train: bool = False, precision: str = "fp32") -> NamedModel:
    """`model` is a name, or a module from `transformers` or `peft`."""
    if isinstance(model, str):
        named = open_model(model, task, to_train=to_train, precision=precision)
    else:
        from torchkiln.models import hub

        named = hub.describe_module(model)
    if named.summary:
        log.info("%s", named.summary)
    return named


def metadata_of(model: Any) -> dict[str, str]:
    """The generation configuration of a `transformers` language model, or of the only one that a module holds."""
    if "transformers.modeling_utils" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        return {}
    found = [module for module in model.modules() if is_transformer(module) and module.can_generate()]
    if not found or not set(found) <= set(found[0].modules()):
        return {}
    from torchkiln.models import generation_config

    return generation_config.metadata_of(found[0])


def open_with_example(name: str, given: Method) -> tuple[Any, Method, dict[str, str]]:
    """The module, its example, and the metadata for its program."""
    named = describe(name)
    return named.module, named.example_or(given), named.metadata


def _with_own_labels(named: NamedModel, labels: Any, like: str) -> Method:
    example = named.require_example()
    sizes = {axis: size for axis, size in example.dynamic_shapes[like].items() if axis < labels.dim()}
    return Method(
        example.args, {**(example.kwargs or {}), "labels": labels}, example.dynamic_shapes | {"labels": sizes}
    )


def training_example(named: NamedModel, given: Method, with_labels: bool) -> Method:
    """The model's own example gains labels: as a loss's target, or for its own loss."""
    example = named.example_or(given)
    if given.args is not None or given.kwargs is not None:
        return example
    if not with_labels:
        own = _with_own_labels(named, *named.labels) if named.labels else example
        return own if given.dynamic_shapes is None else Method(own.args, own.kwargs, given.dynamic_shapes)
    torch = need("torch", f"Loading '{named.name}'")
    first, shapes = example.args[0], given.dynamic_shapes
    batch = torch.cat([first, first]) if len(first) == 1 else first  # BatchNorm cannot train on one value
    if shapes is None and named.labels and not first.is_floating_point():
        shapes = example.dynamic_shapes | {"target": {0: example.dynamic_shapes[named.labels[1]][0]}}
    return Method((batch, *example.args[1:], torch.zeros(len(batch), dtype=torch.int64)), example.kwargs, shapes)


def open_for_training(name: str, given: Method, with_labels: bool) -> tuple[Any, Method, dict[str, str]]:
    """As `open_with_example`, in training mode and with labels."""
    named = describe(name, to_train=True)
    return named.module.train(), training_example(named, given, with_labels), named.metadata
