"""The last layer of a `transformers` classifier."""

from collections.abc import Sequence
from typing import Any

import torch

from torchkiln.errors import UnsupportedError
from torchkiln.models.weights import seeded


def layers_of(model: Any) -> list[str]:
    """The children that follow the trunk and have weights."""
    children = model.named_children() if model.base_model is not model else ()
    return [name for name, child in children if child is not model.base_model and any(True for _ in child.parameters())]


def last_layer(model: Any) -> str:
    layers = (
        name
        for head in layers_of(model)
        for name, layer in model.get_submodule(head).named_modules(prefix=head)
        if isinstance(layer, torch.nn.Linear) and layer.out_features == model.config.num_labels
    )
    if found := list(layers):
        return str(found[-1])
    raise UnsupportedError(f"The {type(model).__name__} has no layer that gives its {model.config.num_labels} scores.")


def set_classes(model: Any, classes: Sequence[str]) -> list[str]:
    """Gives it a fresh last layer if their number is new. Returns the parameters of that."""
    fresh = []
    if len(classes) != model.config.num_labels:
        old = model.get_submodule(name := last_layer(model))
        with seeded():
            new = torch.nn.Linear(old.in_features, len(classes), old.bias is not None, dtype=old.weight.dtype)
        model.set_submodule(name, new)
        model.num_labels, model.config.problem_type = len(classes), None
        fresh = [key for key, _ in new.named_parameters(name)]
    model.config.id2label = dict(enumerate(classes))
    model.config.label2id = {name: index for index, name in enumerate(classes)}
    return fresh
