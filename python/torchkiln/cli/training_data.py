"""The data that `kiln train` is given, as samples for its trainer."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln import _arrays
from torchkiln.cli import terminal, text_training
from torchkiln.data import image_formats, image_probing, labels, text, text_files
from torchkiln.errors import InputError
from torchkiln.training import datasets, texts, token_batches
from torchkiln.training.datasets import Data
from torchkiln.training.epochs import Samples
from torchkiln.training.trainer import Trainer

_HELD_OUT_SHARE = 10


def _read_one(path: Path, options: argparse.Namespace) -> tuple[Data, Data | None]:
    if path.suffix.lower() in text_files.TABLE_SUFFIXES and not path.is_dir():
        classifies = options.task and options.task == text_training.CLASSIFICATION
        return texts.read_texts(path, dict(options.column), classifies, options.encoding), None
    if options.column or options.max_length:
        raise InputError(f"--column and --max-length apply only to text, and '{path}' is no CSV or JSON Lines file.")
    return datasets.read_data(path)


def read(options: argparse.Namespace) -> tuple[Data, Data | None]:
    """What to train on, and what to validate on."""
    with terminal.working(f"Reading {options.data}"):
        data, held = _read_one(options.data, options)
        held = _read_one(options.val, options)[0] if options.val else held
    is_text = isinstance(data, texts.Texts)
    if held and (type(held) is not type(data) or (is_text and (held.classes is None) != (data.classes is None))):
        raise InputError(f"'{options.val}' is not the same kind of data as '{options.data}'.")
    if data.classes is not None and len(data.classes) < 2:
        kind = "label" if is_text else "class folder"
        raise InputError(f"'{options.data}' has only the {kind} '{data.classes[0]}'; a classifier needs two.")
    if held is not None or len(data.labels) < _HELD_OUT_SHARE:
        return data, held
    # Every tenth of a shuffle sorted by class, so that each class gives its share.
    order = np.random.default_rng(0).permutation(len(data.labels))
    order = order[np.argsort(data.labels[order], kind="stable")]
    chosen = np.arange(len(order)) % _HELD_OUT_SHARE == _HELD_OUT_SHARE - 1
    return data.subset(np.sort(order[~chosen])), data.subset(np.sort(order[chosen]))


def _check_labels(trainer: Trainer, data: Data) -> None:
    scores = trainer.signatures["predict"].outputs[0].shape if "predict" in trainer.signatures else ()
    count = scores[1] if len(scores) == 2 else None
    if isinstance(count, int) and len(wrong := data.labels[(data.labels < 0) | (data.labels >= count)]):
        raise InputError(
            f"The data have the label {wrong[0]}, but the model's classes are 0 to {count - 1}. "
            "--classes gives it a new head."
        )


def samples_of(trainer: Trainer, parts: list[Data], keeps_classes: bool) -> list[Samples]:
    if len(trainer.inputs) != 2:
        raise InputError(
            f"kiln train gives samples and labels, but the step takes: {', '.join(map(str, trainer.inputs))}."
        )
    spec = trainer.inputs[0]
    image_format, classes = image_formats.from_metadata(trainer.metadata), trainer.labels
    if image_format is None and parts[0].holds_images:
        shape = [size if isinstance(size, int) else None for size in spec.shape[1:]]
        image_format = image_probing.format_to_train((parts[0].sample_shape or ()) if None in shape else shape)  # type: ignore[arg-type]
    if parts[0].classes and not (classes and (keeps_classes or set(parts[0].classes) <= set(classes))):
        classes = parts[0].classes
    for key, value in (image_formats.as_metadata(image_format) | labels.as_metadata(classes)).items():
        trainer.set_metadata(key, value)
    if classes:
        parts = [part.numbered_as(classes) for part in parts]
    for part in parts:
        _check_labels(trainer, part)
    dtype, label_dtype = (_arrays.numpy_dtype(given.dtype).name for given in trainer.inputs)
    return [
        Samples.of_pairs(part.reader(image_format, dtype, terminal.progress), part.labels.astype(label_dtype))
        for part in parts
    ]


def text_samples_of(trainer: Trainer, parts: list[Any], max_length: int | None) -> list[Samples]:
    """A checkpoint keeps its limit of length. One that has no names for its classes yet takes the data's."""
    max_length, classes = max_length or text.trained_length(trainer.metadata), trainer.labels
    if parts[0].classes and classes:
        if text_training.are_unnamed(classes) and len(classes) == len(parts[0].classes):
            classes = parts[0].classes
            for key, value in labels.as_metadata(classes).items():
                trainer.set_metadata(key, value)
        parts = [part.numbered_as(classes) for part in parts]
    return [token_batches.samples_of(part, trainer, max_length, terminal.progress) for part in parts]
