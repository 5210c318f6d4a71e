"""A command's inputs, from --input and --text."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln._arrays import Array
from torchkiln.data import images, sound, sound_formats, tensor_files
from torchkiln.errors import InputError
from torchkiln.generation.texts import tokenizer_of
from torchkiln.models.named import NamedModel
from torchkiln.program import Program


def split_option(option: str) -> tuple[str | None, Path]:
    name, equals, path = option.partition("=")
    return (name, Path(path)) if equals and not Path(option).exists() else (None, Path(option))


def sounds_among(options: Sequence[str]) -> list[Path]:
    return [path for _, path in map(split_option, options) if sound.is_sound(path)]


def _sound_batch(paths: Sequence[Path], metadata: Mapping[str, str]) -> Array:
    if (form := sound_formats.from_metadata(metadata)) is None:
        raise InputError(f"This model does not say how to prepare '{paths[0]}'. Give its features in a .npy file.")
    batch, mask = form.batch([sound.read(path, form.rate) for path in paths])
    if not form.least_samples and not mask.all():
        raise InputError("The sounds have different lengths, so they cannot share a batch. Give one at a time.")
    return batch


def read_inputs(
    options: Sequence[str],
    names: Sequence[str],
    preprocess: Callable[[Any], Any] | None,
    metadata: Mapping[str, str] | None = None,
) -> dict[str, Array]:
    """Files without a name fill the inputs in order. Several images or sounds for one input make a batch."""
    given: dict[str, Array] = {}
    pictures: dict[str | None, list[Array]] = {}
    unnamed: list[Array] = [_sound_batch(sounds, metadata or {})] if (sounds := sounds_among(options)) else []
    for name, path in map(split_option, options):
        if sound.is_sound(path):
            continue
        if images.is_image(path):
            if preprocess is None:
                raise InputError(
                    f"Only a torchvision, timm or hub image model, or one from `kiln train`, says how to prepare "
                    f"'{path}'. Give a .npy file."
                )
            pictures.setdefault(name, []).append(np.asarray(preprocess(images.open_image(path))))
            continue
        loaded = tensor_files.read_tensors(path)
        if isinstance(loaded, dict):
            if name is not None and name in loaded:
                loaded = loaded[name]
            elif len(loaded) == 1 and (name is not None or not set(loaded) <= set(names)):
                (loaded,) = loaded.values()
            elif list(loaded) == [f"arr_{i}" for i in range(len(loaded))]:
                unnamed += loaded.values()
                continue
        if isinstance(loaded, dict):
            given |= loaded
        elif name is None:
            unnamed.append(loaded)
        else:
            given[name] = loaded
    for name, batch in pictures.items():
        if len({picture.shape for picture in batch}) > 1:
            raise InputError(
                "The images come out at different sizes, so they cannot share a batch. Give one at a time."
            )
        if name is None:
            unnamed.append(np.stack(batch))
        else:
            given[name] = np.stack(batch)
    free = [name for name in names if name not in given]
    if len(unnamed) > len(free):
        raise InputError(
            f"{len(given) + len(unnamed)} inputs were given, but the model takes {len(names)}: {', '.join(names)}."
        )
    return given | dict(zip(free, unnamed, strict=False))


def tokenized(texts: Sequence[str], named: NamedModel) -> dict[str, Array]:
    if not texts:
        return {}
    if named.tokenizer is None:
        raise InputError(f"--text needs an hf: model with a tokenizer, and '{named.name}' has none.")
    if named.tokenizer.pad_token is None:
        named.tokenizer.pad_token = named.tokenizer.eos_token
    encoded = named.tokenize(texts)
    if not encoded["input_ids"][0]:
        raise InputError("--text is empty.")
    return {name: np.array(rows, np.int64) for name, rows in encoded.items()}


def tokenized_for(program: Program, texts: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """By the tokenizer that the program carries."""
    if not texts:
        return {}
    tokenizer = tokenizer_of(program)
    tokens, mask = tokenizer.padded(list(map(tokenizer.encode, texts)), tokenizer.pads_on_left)
    return {"input_ids": tokens} | ({"attention_mask": mask} if "attention_mask" in names else {})
