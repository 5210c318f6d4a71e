"""The trainer for a Hugging Face model that learns from text, on its own loss."""

import argparse

from torchkiln._extras import is_adapted
from torchkiln._stages import log
from torchkiln.errors import InputError
from torchkiln.models.named import NamedModel
from torchkiln.training.texts import Texts

CLASSIFICATION = "text-classification"
# Pretrained transformers forget what they know at the rates that suit a new head.
_RATE = 5e-5
_ADAPTER_RATE = 5e-4


def usual_rate(named: NamedModel) -> float:
    return _ADAPTER_RATE if is_adapted(named.module) else _RATE


def _placeholders(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]


def are_unnamed(classes: list[str]) -> bool:
    return classes == _placeholders(len(classes))


def _classes_wanted(named: NamedModel, options: argparse.Namespace, texts: Texts | None) -> list[str] | None:
    """None if the model's own will do."""
    own, count = list(named.classes or ()), options.classes
    if texts is None or texts.classes is None:
        return None if count in (None, len(own)) else _placeholders(count)
    if count not in (None, len(texts.classes)):
        raise InputError(f"--classes is {count}, but the data have {len(texts.classes)} labels.")
    is_trained = not named.new_weights and not are_unnamed(own)
    are_places = all(map(str.isdecimal, texts.classes)) and len(texts.classes) != len(own)
    return None if is_trained and not are_places and texts.names_among(own) else texts.classes


def fit_to_texts(named: NamedModel, options: argparse.Namespace, texts: Texts | None) -> list[str]:
    """Gives a classifier the data's classes. Returns the parameters that are new."""
    import torch

    from torchkiln.models import adapters, heads

    if named.tokenizer is None:
        raise InputError(f"Training on text needs an hf: model with a tokenizer, and '{named.name}' has none.")
    model, fresh = adapters.transformer_of(named.module), list(named.new_weights)
    if named.classes is None:
        if options.classes or (texts and texts.classes):
            raise InputError(f"'{named.name}' is a {type(model).__name__}. For classes, give --task {CLASSIFICATION}.")
        if not model.can_generate():
            raise InputError(
                f"'{named.name}' is a {type(model).__name__}, which is no language model. To classify, the data need "
                "a column 'label'; if it has another name, give --column label=NAME."
            )
        return fresh
    if texts and texts.classes is None:
        raise InputError(
            f"'{named.name}' is a classifier, but '{options.data}' has no column 'label'. If it has another name, "
            "give --column label=NAME."
        )
    if classes := _classes_wanted(named, options, texts):
        if is_adapted(named.module) and len(classes) != len(named.classes):
            raise InputError(f"The adapter has {len(named.classes)} classes, and {len(classes)} are asked for.")
        if layer := heads.set_classes(model, classes):
            log.warning("A new head with %d classes takes the place of the model's own.", len(classes))
        named.classes, fresh = classes, fresh + layer
    model.config.problem_type = "single_label_classification"
    if named.labels is None or named.labels[0].is_floating_point():  # it was a regression, or had several labels
        named.labels = torch.zeros(2, dtype=torch.int64), "input_ids"
    return fresh
