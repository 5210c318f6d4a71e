"""A command's inputs: from the --input files, or else made up from a seed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln._arrays import Array
from torchkiln.cli import images, tensor_files
from torchkiln.errors import InputError
from torchkiln.models.named import NamedModel
from torchkiln.program import CompiledMethod
from torchkiln.specs import Dim

_MAX_MADE_UP_ELEMENTS = 2**31
_SEARCH_STEPS = 256


def split_option(option: str) -> tuple[str | None, Path]:
    name, equals, path = option.partition("=")
    return (name, Path(path)) if equals and not Path(option).exists() else (None, Path(option))


def read_inputs(
    options: Sequence[str], names: Sequence[str], preprocess: Callable[[Any], Any] | None
) -> dict[str, Array]:
    """Files without a name fill the inputs in order. Several images for one input make a batch."""
    given: dict[str, Array] = {}
    pictures: dict[str | None, list[Array]] = {}
    unnamed: list[Array] = []
    for name, path in map(split_option, options):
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


def made_up(dtype: str, shape: Sequence[int], generator: np.random.Generator) -> Array:
    """Whole numbers are 0 or 1, which suit an index, a label and a mask alike."""
    if np.prod(shape, dtype=float) > _MAX_MADE_UP_ELEMENTS:
        raise InputError(f"An input of {list(shape)} is too large to make up.")
    if "float" in dtype:
        return np.asarray(generator.standard_normal(tuple(shape), np.float32)).astype(
            dtype.replace("bfloat16", "float32")
        )
    return np.asarray(generator.integers(0, 2, tuple(shape))).astype(dtype)


def varied(example: Array, generator: np.random.Generator) -> Array:
    """Other values. Whole numbers stay within the example's range, widened to 0 and 1, and distinct if they were."""
    if example.dtype.kind == "f" or example.dtype == bool or not example.size:
        return made_up(example.dtype.name, example.shape, generator)
    low, high = min(int(example.min()), 0), max(int(example.max()), 1)
    if np.unique(example).size == example.size and high - low < 2**62:
        drawn = low + generator.choice(high - low + 1, example.size, replace=False)
    else:
        drawn = generator.integers(low, high, example.size, endpoint=True)
    return drawn.astype(example.dtype).reshape(example.shape)


def typical_size(dim: Dim, axis: int) -> int:
    wanted = 2 if axis == 0 else 32
    return max(dim.min, wanted if dim.max is None else min(wanted, dim.max))


def typical_sizes(method: CompiledMethod) -> list[int]:
    """Values of the method's dynamic sizes that it accepts."""
    leading = {spec.shape[0] for spec in method.inputs if spec.shape}
    start = [typical_size(dim, 0 if dim in leading else 1) for dim in method.signature.sizes]
    # The other sizes grow first, with the batch left small.
    for held in (leading, set()):
        for step in (*range(_SEARCH_STEPS), *(_SEARCH_STEPS << doublings for doublings in range(8))):
            sizes = [
                size if dim in held else min(size + step, dim.max or size + step)
                for size, dim in zip(start, method.signature.sizes, strict=True)
            ]
            if method.input_shapes(sizes) is not None:
                return sizes
    raise InputError("Kiln found no sizes that the model accepts. Give its inputs with --input.")


def made_up_inputs(method: CompiledMethod, sizes: Sequence[int], generator: np.random.Generator) -> list[Array]:
    shapes = method.input_shapes(sizes) or []
    return [made_up(spec.dtype, shape, generator) for spec, shape in zip(method.inputs, shapes, strict=True)]
