"""A command's inputs, from --input and --text."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchkiln._arrays import Array
from torchkiln.data import images, sound, tensor_files
from torchkiln.data.preparation import Preparation
from torchkiln.errors import InputError


def split_option(option: str) -> tuple[str | None, Path]:
    name, equals, path = option.partition("=")
    return (name, Path(path)) if equals and not Path(option).exists() else (None, Path(option))


def sounds_among(options: Sequence[str]) -> list[Path]:
    return [path for _, path in map(split_option, options) if sound.is_sound(path)]


def texts_of(options: argparse.Namespace) -> list[Any]:
    """Strings, or pairs of them."""
    texts, seconds = getattr(options, "text", []), getattr(options, "text_pair", [])
    if seconds and len(texts) not in (1, len(seconds)):
        raise InputError("Give one --text for all the --text-pair options, or one for each.")
    return list(zip(texts * (len(seconds) // len(texts)), seconds, strict=True)) if seconds else list(texts)


def read_inputs(options: argparse.Namespace, how: Preparation, names: Sequence[str]) -> dict[str, Array]:
    """Several texts, pictures or sounds make a batch. Tensor files without a name fill the other `names` in order."""
    files = list(map(split_option, getattr(options, "input", [])))
    given: dict[str, Array] = {}
    if texts := texts_of(options):
        given |= how.texts(texts, options.truncate, prompt_name=options.prompt_name)
    if sounds := [path for _, path in files if sound.is_sound(path)]:
        given |= how.sounds(sounds)
    pictures = [(name, path) for name, path in files if images.is_image(path)]
    for name in dict.fromkeys(name for name, _ in pictures):
        if name is not None and name not in how.inputs:
            raise InputError(f"--input names '{name}', but the model takes: {', '.join(how.inputs)}.")
        given |= how.pictures([path for its_name, path in pictures if its_name == name], name)
    start = how.decoder_start(len(next(iter(given.values())))) if given else {}
    tensors = [(name, path) for name, path in files if not (sound.is_sound(path) or images.is_image(path))]
    return start | given | tensor_files.read_inputs(tensors, [name for name in names if name not in given])
