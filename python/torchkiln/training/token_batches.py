"""Texts as a step's arguments, by the tokenizer that the trainer carries."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln import _metadata
from torchkiln._arrays import Array
from torchkiln._stages import log
from torchkiln.data import text
from torchkiln.defaults import IGNORED, Default
from torchkiln.errors import InputError
from torchkiln.specs import Dim
from torchkiln.training.epochs import Samples
from torchkiln.training.progress import Progress, silent
from torchkiln.training.texts import Texts
from torchkiln.training.trainer import Trainer

USUAL_MAX_LENGTH = 512

# The tokens that a model reads, and those that it is to give.
_Row = tuple[list[int], list[int]]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class LanguageRows:
    """The loss is over the assistant's turns, or else the whole text. Each ends with a token that stops `generate`."""

    def __init__(self, metadata: Mapping[str, str], has_encoder: bool) -> None:
        self._tokenizer, self._has_encoder = text.Tokenizer(metadata), has_encoder
        self.options = _metadata.read(metadata, text.GENERATION_KEY, Mapping[str, Any])
        ends = self.options.get("eos_token_id", [])
        self._ends = ends if isinstance(ends, list) else [ends]

    def _end_for(self, tokens: Sequence[int]) -> list[int]:
        return [] if set(tokens) & set(self._ends) else self._ends[:1]

    def _chat(self, messages: Sequence[Mapping[str, Any]]) -> _Row:
        def finished(count: int) -> list[int]:
            return self._tokenizer.encode_chat(messages[:count], {"add_generation_prompt": False})

        replies = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        tokens = finished(replies[-1] + 1)
        labels = [IGNORED] * len(tokens)
        for index in replies:
            start = _common_length(self._tokenizer.encode_chat(messages[:index]), tokens)
            end = len(tokens) if index == replies[-1] else _common_length(finished(index + 1), tokens)
            labels[start:end] = tokens[start:end]
        stop = self._end_for(tokens[start:])
        return tokens + stop, labels + stop

    def row(self, sample: Any) -> _Row:
        encode = self._tokenizer.encode
        if isinstance(sample, str):
            if self._has_encoder:
                raise InputError("A model with an encoder needs the columns 'prompt' and 'response'.")
            tokens = encode(sample)
            return (tokens + self._end_for(tokens[-1:]),) * 2
        if self._tokenizer.chat_template and not self._has_encoder:
            return self._chat(sample)
        if [message["role"] for message in sample] != ["user", "assistant"]:
            raise InputError("The model has no chat template, so each sample must be one prompt and one response.")
        prompt, response = (str(message.get("content")) for message in sample)
        if self._has_encoder:
            tokens = encode(response)
            return encode(prompt), tokens + self._end_for(tokens[-1:])
        tokens = encode(prompt + " " * (not prompt[-1:].isspace() and not response[:1].isspace()) + response)
        tokens += self._end_for(tokens[-1:])
        start = _common_length(encode(prompt), tokens)
        return tokens, [IGNORED] * start + tokens[start:]


def _length_limit(trainer: Trainer, wanted: int | None) -> int:
    sizes = {spec.name: spec.shape for spec in trainer.inputs}
    if not sizes.keys() >= {"input_ids", "labels"} or not isinstance(length := sizes["input_ids"][-1], Dim):
        raise InputError(
            "Text needs a step that takes input_ids of any length and labels, as an hf: model's does, "
            f"but this takes: {', '.join(map(str, trainer.inputs))}."
        )
    if wanted and length.max and wanted > length.max:
        raise InputError(f"--max-length is {wanted}, but the model takes at most {length.max} tokens.")
    return wanted or min(length.max or USUAL_MAX_LENGTH, USUAL_MAX_LENGTH)


def _padded_labels(rows: Sequence[Sequence[int]]) -> Array:
    labels = np.full((len(rows), max(map(len, rows))), IGNORED, np.int64)
    for place, row in zip(labels, rows, strict=True):
        place[: len(row)] = row
    return labels


def samples_of(texts: Texts, trainer: Trainer, max_length: int | None, progress: Progress = silent) -> Samples:
    """Every text is tokenized now, so that a bad one stops the run before it starts."""
    limit, metadata, taken = _length_limit(trainer, max_length), trainer.metadata, {s.name: s for s in trainer.inputs}
    generates = len(taken["labels"].shape) == 2 and text.GENERATION_KEY in metadata
    if generates and texts.classes:
        raise InputError("The data have labels, but this is a language model. Start from its hf: name.")
    if not generates and not texts.classes:
        raise InputError(
            "The data have no column 'label', and this is no language model. "
            "If it has another name, give --column label=NAME."
        )
    trainer.set_metadata(text.MAX_LENGTH_KEY, str(limit))
    has_encoder = "decoder_input_ids" in taken
    language = None if texts.classes else LanguageRows(metadata, has_encoder)
    # A classifier's tokenizer cuts a text itself, and so keeps the token that closes it.
    tokenizer = text.Tokenizer(trainer.metadata)
    rows: list[_Row] = []
    cut = 0
    with progress("Tokenizing", len(texts.labels)) as advance:
        for sample in texts.samples:
            tokens, labels = language.row(sample) if language else (tokenizer.encode(str(sample)), [])
            cut += max(len(tokens), len(labels)) > limit - (language is None)
            if not language or has_encoder or any(label != IGNORED for label in labels[1:limit]):
                rows.append((tokens[:limit], labels[:limit]))
            advance(1, "")
    if not rows:
        raise InputError(f"No sample has a token to learn within its first {limit}. Give a larger --max-length.")
    if cut:
        lost = len(texts.labels) - len(rows)
        left_out = f", and {lost} with no reply by then are left out" if lost else ""
        log.warning("%d samples are cut at %d tokens%s. --max-length sets that limit.", cut, limit, left_out)

    def arguments(indices: Array) -> tuple[tuple[Any, ...], dict[str, Array]]:
        tokens, mask = tokenizer.padded([rows[index][0] for index in indices], on_left=False)
        labels = _padded_labels([rows[index][1] for index in indices]) if language else texts.labels[indices]
        batch = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
        if language and has_encoder:
            shift = Default(0, "labels", (0, 1), first=language.options.get("decoder_start_token_id", 0))
            batch["decoder_input_ids"] = shift.beside(labels, "int64")
        return (), {name: value for name, value in batch.items() if name in taken}

    return Samples(arguments, texts.labels[: len(rows)])
