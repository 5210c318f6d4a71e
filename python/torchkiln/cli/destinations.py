"""Checks the files that a command will write, before the long work and not after it."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from torchkiln import _core, models
from torchkiln._files import refuse_overwriting
from torchkiln.cli.inputs import split_option
from torchkiln.errors import FileError, InputError

_HUB_SUFFIXES = (".json", ".safetensors", ".bin", ".pth", ".txt", ".model", ".jinja", ".py")


def _files_of(model: str) -> Iterator[Path]:
    if models.is_file(model):
        yield Path(model)
    elif model.startswith("hf:"):
        yield from (path for path in Path(model.removeprefix("hf:")).glob("*") if path.suffix in _HUB_SUFFIXES)
    else:
        yield Path(model.rpartition(":")[0])


def _inputs_of(options: argparse.Namespace) -> list[Path]:
    given = vars(options)
    names = [given["model"]] if "model" in given else given.get("models", [])
    paths = [path for name in names for path in _files_of(name)]
    if given.get("resume"):  # the checkpoint may stand for its model
        paths = [path for path in paths if path.resolve() != options.output.resolve()]
    paths += [split_option(option)[1] for option in given.get("input", [])]
    return [*paths, *given.get("calibration", []), *filter(None, (given.get("data"), given.get("val")))]


def check(options: argparse.Namespace) -> None:
    outputs = [
        path for name in ("output", "json", "html", "trace") if isinstance(path := vars(options).get(name), Path)
    ]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InputError(f"'{outputs[0]}' is given for two outputs.")
    for path in outputs:
        if not path.resolve().parent.is_dir():
            raise FileError(f"Cannot write '{path}': its folder does not exist.")
        if path.is_dir():
            raise FileError(f"Cannot write '{path}': it is a folder.")
        refuse_overwriting(path, _inputs_of(options))
        _core.AtomicFile(path).discard()
