"""Tensors in .npy, .npz and .safetensors files. Nothing is unpickled."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from torchkiln._arrays import Array
from torchkiln._files import replacing
from torchkiln.errors import FileError, InputError

SUFFIXES = (".npy", ".npz", ".safetensors")


def _read_safetensors(path: Path) -> dict[str, Array]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not iterable)
    except (safetensors.SafetensorError, TypeError) as error:
        raise FileError(f"Cannot read '{path}': {error}") from None


def read_tensors(path: Path) -> Array | dict[str, Array]:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(
            f"'{path}' is not a kind of input that Kiln reads: use {', '.join(SUFFIXES)}, a picture or a sound file."
        )
    if not path.is_file():
        raise FileError(f"Cannot open '{path}': there is no such file.")
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return (
                loaded if isinstance(loaded, np.ndarray) else {name: np.asarray(loaded[name]) for name in loaded.files}
            )
    except (OSError, ValueError, EOFError, SyntaxError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = (
            "it is damaged, foreign, or holds Python objects, which Kiln never unpickles"
            if "pickle" in str(error)
            else error
        )
        raise FileError(f"Cannot read '{path}': {reason}") from None


def read_inputs(files: Sequence[tuple[str | None, Path]], names: Sequence[str]) -> dict[str, Array]:
    """Each file comes with its input's name, or None. Tensors without a name fill the other inputs in order."""
    given: dict[str, Array] = {}
    unnamed: list[Array] = []
    for name, path in files:
        loaded = read_tensors(path)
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
    free = [name for name in names if name not in given]
    if len(unnamed) > len(free):
        raise InputError(
            f"{len(given) + len(unnamed)} inputs were given, but the model takes {len(names)}: {', '.join(names)}."
        )
    return given | dict(zip(free, unnamed, strict=False))


def check_writable(path: Path, count: int) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"'{path}' must end in one of {', '.join(SUFFIXES)}.")
    if path.suffix.lower() == ".npy" and count != 1:
        raise InputError(f"The model has {count} results, but a .npy file holds one. Use .npz or .safetensors.")


def write_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    check_writable(path, len(tensors))
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(tensors.values())), allow_pickle=False)
        elif path.suffix.lower() == ".npz":
            with zipfile.ZipFile(file, "w") as archive:
                for name, tensor in tensors.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                        np.save(entry, tensor, allow_pickle=False)
        else:
            file.write(safetensors.numpy.save(dict(tensors)))
