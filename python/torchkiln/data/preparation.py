"""Text, pictures and sound as a method's tensors, by what a program's metadata says."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchkiln import _arrays, _metadata
from torchkiln._arrays import Array
from torchkiln._stages import log
from torchkiln.data import image_formats, images, labels, sound, sound_formats, text
from torchkiln.errors import InputError, UnsupportedError
from torchkiln.specs import Dim, TensorSpec

# Each names the class of a processor that could not be kept as data.
UNKNOWN_TOKENIZER, UNKNOWN_EXTRACTOR = "unknown tokenizer", "unknown feature extractor"
SOUND_INPUTS = ("input_values", "input_features")
_BY_NAME = "Compile the model by its hf:, timm: or torchvision: name, or give arrays."


def _is_messages(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, Mapping) for item in value)


def _samples_in(data: Any, is_one: bool) -> list[Any]:
    samples = [data] if is_one or not isinstance(data, list | tuple) else list(data)
    if not samples:
        raise InputError("There is nothing to prepare: the list is empty.")
    return samples


def _texts_in(data: Any, text_pair: Any) -> list[Any]:
    if isinstance(data, np.ndarray) and data.dtype.kind in "UO":
        data = data.tolist()
    if text_pair is None and isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], str):
        raise InputError("A tuple of two texts is ambiguous. Give [a, b] for a batch, or [(a, b)] for one pair.")
    texts = _samples_in(data, _is_messages(data))
    if text_pair is not None:
        if len(seconds := _samples_in(text_pair, False)) != len(texts):
            raise InputError(f"Pairs need as many second texts as first ones, not {len(seconds)} for {len(texts)}.")
        texts = list(zip(texts, seconds, strict=True))
    for sample in texts:
        is_pair = isinstance(sample, list | tuple) and len(sample) == 2 and all(isinstance(s, str) for s in sample)
        if not (isinstance(sample, str) or is_pair or _is_messages(sample)):
            raise InputError(f"This model takes a text, a pair of texts or chat messages, but got {sample!r:.60}.")
    return texts


def _size_of(spec: TensorSpec, axis: int) -> tuple[int | None, bool]:
    """The most that the axis takes, and whether it takes only that."""
    size = spec.shape[axis] if spec.shape else None
    return (size.max, False) if isinstance(size, Dim) else (size, size is not None)


class Preparation:
    """An input with no shape takes any. The library's own `processor` and `tokenizer` do what the metadata cannot."""

    def __init__(
        self,
        metadata: Mapping[str, str],
        inputs: Sequence[TensorSpec],
        processor: Callable[[Any], Any] | None = None,
        tokenizer: Any = None,
    ) -> None:
        self._metadata, self._processor, self._own_tokenizer = metadata, processor, tokenizer
        self.inputs = {spec.name: spec for spec in inputs}
        self._image_format = image_formats.from_metadata(metadata)
        self._sound_format = sound_formats.from_metadata(metadata)
        self.takes_images = bool(self._image_format or processor)
        self.takes_sound = bool(self._sound_format) or UNKNOWN_EXTRACTOR in metadata
        has_tokenizer = tokenizer is not None or text.KEY in metadata or UNKNOWN_TOKENIZER in metadata
        # A model that hears or reads pictures has a tokenizer for its results.
        self.takes_text = has_tokenizer and ("input_ids" in self.inputs or not (self.takes_images or self.takes_sound))

    @functools.cached_property
    def _tokenizer(self) -> text.Tokenizer:
        return text.Tokenizer(self._metadata)

    def _input_among(self, *names: str) -> TensorSpec:
        if not self.inputs:
            raise InputError("This method has no inputs to prepare.")
        return next((self.inputs[name] for name in names if name in self.inputs), next(iter(self.inputs.values())))

    def _refuse_unknown(self, key: str) -> None:
        if key in self._metadata:
            raise UnsupportedError(
                f"The model's {self._metadata[key]:.60} runs steps in Python that a file cannot keep as data. "
                "Run it yourself, and give its arrays."
            )

    def _not_taken(self, kind: str, if_none_is: str) -> InputError:
        kinds = {"text": self.takes_text, "pictures": self.takes_images, "sound": self.takes_sound}
        taken = " and ".join(name for name, is_taken in kinds.items() if is_taken)
        return InputError(f"This program takes {taken}, not {kind}." if taken else if_none_is)

    def _taken(self, main: TensorSpec, array: Array, others: Mapping[str, Array]) -> dict[str, Array]:
        """Those that the method takes, in its dtypes."""
        arrays = {main.name: array} | {name: value for name, value in others.items() if name in self.inputs}
        dtypes = {name: _arrays.numpy_dtype(self.inputs[name].dtype) for name in arrays}
        return {name: value.astype(dtypes[name], copy=False) for name, value in arrays.items()}

    def texts(
        self, texts: Sequence[Any], truncate: bool = False, prompt: str | None = None, prompt_name: str | None = None
    ) -> dict[str, Array]:
        """Each is a string, a pair of strings, or chat messages."""
        if not self.takes_text:
            raise self._not_taken(
                "text", "This program has no tokenizer for its input. Compile the model by its hf: name."
            )
        main = self._input_among("input_ids")
        limit, is_fixed = _size_of(main, -1)
        if text.KEY not in self._metadata and self._own_tokenizer is not None:
            encoded = self._own_tokenizer(list(texts), padding=len(texts) > 1, truncation=truncate, max_length=limit)
            batch = {name: np.array(rows) for name, rows in encoded.items()}
        else:
            self._refuse_unknown(UNKNOWN_TOKENIZER)
            prefix = self._tokenizer.prompt_for(prompt, prompt_name)
            batch = self._tokenizer.batch(texts, prefix, limit, truncate, pads_to_limit=is_fixed)
        if "attention_mask" not in self.inputs and not np.all(batch.get("attention_mask", 1)):
            raise InputError(
                "The texts would need padding, but the program takes no attention_mask, so that would change its "
                "results. Give one text at a time, to a program whose length may vary."
            )
        return self._taken(main, batch.pop("input_ids"), batch)

    def pictures(self, pictures: Sequence[Any], name: str | None = None) -> dict[str, Array]:
        """`name` is that of the input, if it is not the usual one."""
        if not self.takes_images:
            raise self._not_taken("pictures", f"This program does not say how to prepare a picture. {_BY_NAME}")
        main, form = self._input_among(name or "pixel_values"), self._image_format
        prepare = form if form and (form.is_known or not self._processor) else self._processor
        if form and prepare is form and len(main.shape) == 4 and all(isinstance(size, int) for size in main.shape[2:]):
            prepare = form.at_size(*main.shape[2:])  # type: ignore[arg-type]
        assert prepare is not None
        rows = [np.asarray(prepare(images.open_image(each, form.loader if form else "kiln"))) for each in pictures]
        if "pixel_mask" not in self.inputs and len({row.shape for row in rows}) > 1:
            raise InputError(
                "The pictures come out at different sizes, so they cannot share a batch. Give one at a time."
            )
        batch = np.zeros((len(rows), *np.max([row.shape for row in rows], axis=0)), rows[0].dtype)
        mask = np.zeros((len(rows), *batch.shape[-2:]), bool)
        for place, shown, row in zip(batch, mask, rows, strict=True):
            place[..., : row.shape[-2], : row.shape[-1]], shown[: row.shape[-2], : row.shape[-1]] = row, True
        return self._taken(main, batch, {"pixel_mask": mask})

    def sounds(self, sounds: Sequence[Any], sampling_rate: int | None = None) -> dict[str, Array]:
        self._refuse_unknown(UNKNOWN_EXTRACTOR)
        if (form := self._sound_format) is None:
            raise self._not_taken("sound", f"This program does not say how to prepare sound. {_BY_NAME}")
        rows = [sound.samples_of(each, sampling_rate, form.rate) for each in sounds]
        if 0 < form.least_samples < max(map(len, rows)):
            seconds = form.least_samples / form.rate
            log.warning("One call hears only the first %g s of a sound. generate() hears all of it.", seconds)
            rows = [row[: form.least_samples] for row in rows]
        batch, mask = form.batch(rows)
        if not form.least_samples and "attention_mask" not in self.inputs and not mask.all():
            raise InputError("The sounds have different lengths, so they cannot share a batch. Give one at a time.")
        return self._taken(self._input_among(*SOUND_INPUTS), batch, {"attention_mask": mask})

    def decoder_start(self, count: int) -> dict[str, Array]:
        """An encoder-decoder model's first token for each row."""
        if "decoder_input_ids" not in self.inputs:
            return {}
        options = _metadata.read(self._metadata, text.GENERATION_KEY, Mapping[str, Any]) or {}
        if (start := options.get("decoder_start_token_id")) is None:
            return {}
        is_token = type(start) is int and 0 <= start < 2**32
        _metadata.require(is_token, text.GENERATION_KEY, "'decoder_start_token_id' must be one token")
        return {"decoder_input_ids": np.full((count, 1), start, np.int64)}

    def samples(self, samples: Sequence[Any], truncate: bool = False) -> dict[str, Array]:
        """Of the kind that the model takes."""
        if self.takes_sound:
            return self.sounds(samples)
        return self.texts(samples, truncate) if self.takes_text else self.pictures(samples)

    def check_sizes(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            spec = self.inputs[name]
            if any(
                isinstance(size, int) and size != given for size, given in zip(spec.shape, array.shape, strict=False)
            ):
                raise InputError(
                    f"The input comes out as {list(array.shape)}, but the program takes only {spec}. Compile it with "
                    "dynamic_shapes='auto', or with a range in --shape."
                )


class TakesRawInputs:
    """What a program, a trainer and an exported file know of their inputs and classes."""

    if TYPE_CHECKING:

        @property
        def metadata(self) -> Mapping[str, str]: ...

    def _inputs_to_prepare(self) -> Sequence[TensorSpec]:
        raise NotImplementedError

    @functools.cached_property
    def _preparation(self) -> Preparation:
        return Preparation(self.metadata, self._inputs_to_prepare())

    @property
    def labels(self) -> list[str] | None:
        """The name of each class, in the order of the model's scores. None if the model names none."""
        return labels.from_metadata(self.metadata)

    def prepare(
        self,
        data: Any = None,
        text_pair: str | Sequence[str] | None = None,
        *,
        images: Any = None,
        sampling_rate: int | None = None,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> dict[str, Any]:
        """Turns text, pictures or sound into keyword arguments, as the model's own library does by default.

        `program(**program.prepare("A kiln is an oven."))` needs neither that library nor PyTorch. The result is always
        a batch: of PyTorch tensors if PyTorch is loaded, and else of NumPy arrays. An encoder-decoder model also gets
        its decoder's first token.

        Args:
            data: One sample, or a list of them. Text is a string or a list of chat messages, and within a list also a
                pair of strings. A picture is a path, a Pillow image or an array of uint8. Sound is a path, an array
                of samples, a tuple of an array and its rate, or a dict with "array" and "sampling_rate".
            text_pair: The second text of each pair.
            images: The pictures, for a model that takes text too.
            sampling_rate: Of arrays of sound, in samples a second.
            truncate: Cuts a text that is too long for the model, which is otherwise refused. A sentence-transformers
                model and a classifier from `kiln train` always cut it.
            prompt: Goes before each text, in place of a sentence-transformers model's default prompt.
            prompt_name: Chooses one of such a model's own prompts, such as "query".
        """
        how, arrays = self._preparation, {}
        for_text = {"text_pair": text_pair, "prompt": prompt, "prompt_name": prompt_name, "truncate": truncate or None}
        misplaced = [name for name, value in for_text.items() if value is not None and not how.takes_text]
        if misplaced := misplaced + ["sampling_rate"] * (sampling_rate is not None and not how.takes_sound):
            raise InputError(f"{misplaced[0]} does not apply to what this model takes.")
        if data is None and images is None:
            raise InputError("prepare() needs a text, a picture or a sound.")
        if images is not None:
            arrays = how.pictures(_samples_in(images, False))
        if data is None:
            pass
        elif how.takes_sound:
            arrays |= how.sounds(_samples_in(data, sound.has_rate(data)), sampling_rate)
        elif how.takes_text:
            arrays |= how.texts(_texts_in(data, text_pair), truncate, prompt, prompt_name)
        elif how.takes_images and images is None:
            arrays = how.pictures(_samples_in(data, False))
        else:
            raise InputError(f"This program does not say how to prepare {data!r:.60}. {_BY_NAME}")
        how.check_sizes(arrays)
        return _arrays.named_results(arrays | how.decoder_start(len(next(iter(arrays.values())))))
