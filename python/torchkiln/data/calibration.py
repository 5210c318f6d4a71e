"""Calibration batches from files, folders and raw samples."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln import _core, defaults
from torchkiln._arrays import Array
from torchkiln._stages import log
from torchkiln.data import conversion, folders, images, sound, tensor_files, text_files
from torchkiln.data.preparation import Preparation
from torchkiln.errors import FileError, InputError
from torchkiln.example import Method
from torchkiln.signature import Signature

# Every batch is held in memory.
_MOST_FILES = 500
_LINE_SUFFIXES = (".txt", ".text", ".md")
# How far a decoder reads its own result.
_DECODER_OPTIONS = '{"max_new_tokens": 32, "num_beams": 1, "do_sample": false}'


class Calibration:
    """`encoding` is that of the text files, if they are neither Unicode nor Windows-1252."""

    def __init__(
        self,
        core: _core.Program,
        signature: Signature,
        preparation: Preparation | None = None,
        encoding: str | None = None,
    ) -> None:
        self._core, self._signature, self._encoding = core, signature, encoding
        self._how = preparation or Preparation(core.metadata(), signature.inputs)

    def _is_sample_file(self, path: Path) -> bool:
        how = self._how
        if how.takes_sound:
            return sound.is_sound(path)
        if how.takes_text:
            return path.suffix.lower() in (*_LINE_SUFFIXES, *text_files.TABLE_SUFFIXES)
        return how.takes_images and images.is_image(path)

    def _is_sample(self, item: Any) -> bool:
        if self._how.takes_sound:
            return sound.has_rate(item)
        if self._how.takes_text:
            is_pair = isinstance(item, tuple) and len(item) == 2
            return all(isinstance(part, str) for part in (item if is_pair else [item]))
        pillow = sys.modules.get("PIL.Image")
        return pillow is not None and isinstance(item, pillow.Image)

    def _files_in(self, folder: Path) -> list[Path]:
        try:
            found = list(folders.files_in(folder))
        except OSError as error:
            raise FileError(f"Cannot read '{error.filename}': {error.strerror}.") from None
        usable = [path for path in found if self._is_sample_file(path) or path.suffix.lower() in tensor_files.SUFFIXES]
        if not usable:
            raise FileError(f"'{folder}' has no tensor files, and no text, pictures or sound that the model takes.")
        if strays := sorted(set(found) - set(usable)):
            log.warning("Leaving out %d files that the model does not take, such as '%s'.", len(strays), strays[0])
        if len(usable) <= _MOST_FILES:
            return usable
        log.warning("Calibrating on %d of the %d files in '%s', evenly spread.", _MOST_FILES, len(usable), folder)
        return [usable[index * len(usable) // _MOST_FILES] for index in range(_MOST_FILES)]

    def _texts_in(self, path: Path) -> list[str]:
        if path.suffix.lower() in _LINE_SUFFIXES:
            return text_files.read_lines(path, self._encoding)
        table = text_files.read_table(path, ["text", "label"], self._encoding)
        if not (texts := [str(cells["text"]) for _, cells in table.rows if cells.get("text")]):
            raise InputError(f"'{path}' has nothing in a column 'text'. Its columns are: {', '.join(table.columns)}.")
        return texts

    def _call(self, given: Mapping[str, Array], source: str) -> Method:
        arrays = defaults.filled_in(given, self._signature.defaults, self._signature.inputs)
        if missing := [name for name in self._how.inputs if name not in arrays]:
            raise InputError(f"{source} has nothing for the input '{missing[0]}'.")
        return Method(*self._signature.unflatten([arrays[name] for name in self._how.inputs]))

    def _tensors_in(self, path: Path) -> Method:
        if not path.exists():
            raise FileError(f"Cannot open '{path}': there is no such file or folder.")
        if path.suffix.lower() not in tensor_files.SUFFIXES:
            raise InputError(f"This model does not say how to prepare '{path}'. Calibrate it on tensor files.")
        given = tensor_files.read_inputs([(None, path)], list(self._how.inputs))
        return self._call(conversion.converted_for(given, self._signature.inputs), f"'{path}'")

    def _with_decoded(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """A decoder's ranges are those of the tokens that it writes."""
        main = next(iter(arrays.values()))
        if not (start := self._how.decoder_start(len(main))):
            return arrays
        result = _core.generate(self._core.clone(), main, arrays.get("attention_mask"), None, _DECODER_OPTIONS, None)
        length = min(map(len, result.new_tokens))
        written = np.array([row[:length] for row in result.new_tokens], np.int64)[:, :-1]
        return arrays | {"decoder_input_ids": np.hstack([start["decoder_input_ids"], written])}

    def _prepared(self, samples: Sequence[Any]) -> Iterator[Method]:
        """One to a batch. A larger fixed batch takes as many, and the last is filled up from the start."""
        rows = self._signature.inputs[0].shape[:1] if samples and self._signature.inputs else ()
        size, endless = next((size for size in rows if isinstance(size, int)), 1), itertools.cycle(samples)
        for _ in range(0, len(samples), size):
            arrays = self._how.samples(list(itertools.islice(endless, size)), truncate=True)
            self._how.check_sizes(arrays)
            yield self._call(self._with_decoded(arrays), "A sample")

    def batches(self, items: Iterable[Any]) -> Iterator[Any]:
        """Whatever is no path and no raw sample is a batch already."""
        samples: list[Any] = []
        for item in items:
            if self._is_sample(item):
                samples.append(item)
            elif not isinstance(item, str | os.PathLike):
                yield item
            else:
                for path in self._files_in(Path(item)) if Path(item).is_dir() else [Path(item)]:
                    if self._is_sample_file(path):
                        samples += self._texts_in(path) if self._how.takes_text else [path]
                    else:
                        yield self._tensors_in(path)
        yield from self._prepared(samples)
