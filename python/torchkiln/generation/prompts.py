"""From `generate`'s arguments to the rows that it continues."""

import dataclasses
from typing import Any

import numpy as np

from torchkiln import _arrays
from torchkiln._arrays import Array
from torchkiln.errors import InputError
from torchkiln.generation.settings import Settings


@dataclasses.dataclass(frozen=True)
class Row:
    """Tokens, a picture or features of sound, without a batch axis."""

    given: Array
    # False where it is padding.
    kept: Array

    @property
    def unpadded(self) -> Array:
        unpadded: Array = self.given[self.kept]
        return unpadded


def whole_row(given: Array) -> Row:
    return Row(given, np.ones(len(given), bool))


def _tokens_of(value: Any, name: str) -> Array:
    try:
        array = np.array(value) if isinstance(value, list | tuple) else _arrays.view_of(value, name)
    except ValueError:
        raise InputError(f"{name} has rows of different lengths. Pad them, and give an attention_mask.") from None
    if array.ndim not in (1, 2) or not array.size or array.dtype.kind not in "iub":
        raise InputError(
            f"{name} must be whole numbers as [length] or [batch, length], with at least one, "
            f"but is {array.dtype}{list(array.shape)}."
        )
    return np.atleast_2d(array).astype(np.int64)


def _masked(rows: Array, attention_mask: Any) -> list[Row]:
    if attention_mask is None:
        return list(map(whole_row, rows))
    mask = _tokens_of(attention_mask, "attention_mask") != 0
    if mask.shape != rows.shape[:2] or not mask.any(axis=1).all():
        raise InputError(f"attention_mask must have the shape {list(rows.shape[:2])}, and keep something of each row.")
    return list(map(Row, rows, mask))


def prompts(input_ids: Any, attention_mask: Any, settings: Settings) -> list[Row]:
    """With no mask, a padding token that is not also an end token is taken for padding."""
    rows = _tokens_of(input_ids, "input_ids")
    if attention_mask is None and settings.pad_token_id not in (None, *settings.eos_token_id):
        is_padding = rows == settings.pad_token_id
        attention_mask = ~is_padding | is_padding.all(axis=1, keepdims=True)
    return _masked(rows, attention_mask)


def sources(input_ids: Any, attention_mask: Any, settings: Settings) -> list[Row]:
    """The encoder's input for each row."""
    if isinstance(input_ids, list | tuple) or _arrays.view_of(input_ids, "input_ids").dtype.kind != "f":
        return _masked(_tokens_of(input_ids, "input_ids"), attention_mask)
    # A speech model with task tokens reads a whole window, padding and all.
    return _masked(_arrays.view_of(input_ids, "input_ids"), None if settings.task_token_ids else attention_mask)


def decoder_prompts(decoder_input_ids: Any, settings: Settings, batch: int) -> list[Row]:
    """By default, with a stand-in for any language that is yet to be detected."""
    start = settings.decoder_start_token_id
    own = [start, *settings.language_token_ids[:1], *settings.task_token_ids]
    rows = _tokens_of(own if decoder_input_ids is None else decoder_input_ids, "decoder_input_ids")
    if len(rows) not in (1, batch):
        raise InputError(f"decoder_input_ids has {len(rows)} rows, but the input has {batch}.")
    if settings.adds_start_token and (rows[:, 0] != start).all():
        rows = np.insert(rows, 0, start, axis=1)
    return list(map(whole_row, np.broadcast_to(rows, (batch, rows.shape[1])).copy()))
