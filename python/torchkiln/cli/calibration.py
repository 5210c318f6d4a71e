"""`--calibration`: files as batches for one method."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln._arrays import Array
from torchkiln.cli import inputs
from torchkiln.data import random_inputs, text_files
from torchkiln.errors import InputError
from torchkiln.example import Method
from torchkiln.models.named import NamedModel
from torchkiln.program import CompiledMethod


def _as_call(method: CompiledMethod, given: Mapping[str, Array], path: Path) -> Method:
    names = [spec.name for spec in method.inputs]
    if missing := [name for name in names if name not in given]:
        raise InputError(f"'{path}' has nothing for the input '{missing[0]}'.")
    return Method(*method.signature.unflatten([given[name] for name in names]))


def read_batches(
    paths: Sequence[Path], method: CompiledMethod, named: NamedModel | None, preprocess: Callable[[Any], Any] | None
) -> Iterator[Method]:
    names = [spec.name for spec in method.inputs]
    for path in paths:
        if path.suffix.lower() != ".txt":
            yield _as_call(method, inputs.read_inputs([str(path)], names, preprocess), path)
        elif named is None or named.tokenizer is None:
            raise InputError(f"Only an hf: model with a tokenizer can be calibrated on '{path}'.")
        else:
            length = method.inputs[0].shape[-1]
            limit = length if isinstance(length, int) else length.max
            for line in text_files.read_lines(path):
                tokens = inputs.tokenized([line], named)
                yield _as_call(method, {name: row[:, :limit] for name, row in tokens.items()}, path)


def made_up_batch(method: CompiledMethod) -> Method:
    arrays = random_inputs.made_up_inputs(method, random_inputs.typical_sizes(method), np.random.default_rng(0))
    return Method(*method.signature.unflatten(arrays))
