"""Continues token sequences with a compiled language model. It needs no PyTorch."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchkiln import _arrays
from torchkiln._arrays import Array
from torchkiln.errors import InputError
from torchkiln.generation.predictors import Predictor, predictor_for
from torchkiln.generation.sampling import Sampler
from torchkiln.generation.settings import Settings
from torchkiln.program import Program

# A generation is many calls, so the program's own turns would not keep two of them apart.
_TURNS: weakref.WeakKeyDictionary[Program, Any] = weakref.WeakKeyDictionary()


def _rows_of(value: Any, name: str) -> Array:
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


def _unpadded(rows: Array, attention_mask: Any) -> list[Array]:
    if attention_mask is None:
        return list(rows)
    mask = _rows_of(attention_mask, "attention_mask") != 0
    if mask.shape != rows.shape or not mask.any(axis=1).all():
        raise InputError(f"attention_mask must have the shape {list(rows.shape)}, and keep something of each row.")
    return [row[kept] for row, kept in zip(rows, mask, strict=True)]


def _sources(source: Any, attention_mask: Any) -> list[Array]:
    """The encoder's input for each row: tokens, or else a picture or features of sound."""
    if isinstance(source, list | tuple) or _arrays.view_of(source, "input_ids").dtype.kind != "f":
        return _unpadded(_rows_of(source, "input_ids"), attention_mask)
    return list(_arrays.view_of(source, "input_ids"))


def _decoder_prompts(given: Any, settings: Settings, batch: int) -> Array:
    rows = _rows_of([settings.decoder_start] if given is None else given, "decoder_input_ids")
    if len(rows) not in (1, batch):
        raise InputError(f"decoder_input_ids has {len(rows)} rows, but the input has {batch}.")
    return np.broadcast_to(rows, (batch, rows.shape[1]))


def _check_room(predictor: Predictor, prompt: int, max_new_tokens: int) -> None:
    if not isinstance(max_new_tokens, int | np.integer) or max_new_tokens < 0:
        raise InputError(f"max_new_tokens is {max_new_tokens!r}, but must be a whole number from 0 up.")
    # The last token is never read back.
    if predictor.limit is not None and prompt + max_new_tokens - 1 > predictor.limit:
        raise InputError(
            f"{prompt} tokens and {max_new_tokens} new ones do not fit: {predictor.limit_text}, or ask for fewer."
        )


def generate(
    program: Program,
    input_ids: Any,
    max_new_tokens: int = 50,
    *,
    attention_mask: Any = None,
    decoder_input_ids: Any = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    on_token: Callable[[int], Any] | None = None,
) -> Any:
    """Gives each row of `input_ids` with its continuation, as int64 of the same kind and rank.

    The result depends only on the arguments. To go on with a conversation, pass all of it: what the program's cache
    already holds is not computed again.

    Args:
        program: A language model from `torchkiln.compile` or `torchkiln.load`.
        input_ids: The prompt, as [length] or [batch, length]. For an encoder-decoder model it is the encoder's input,
            which may be features, and the result is the decoder's tokens.
        max_new_tokens: The most tokens to add to each row.
        attention_mask: Zero where `input_ids` is padding.
        decoder_input_ids: How an encoder-decoder model's result starts. By default, with its start token.
        temperature: Zero takes the likeliest token; more samples.
        top_k: Samples only from this many of the likeliest tokens.
        top_p: Samples only from the fewest likeliest tokens that have this much of the probability.
        seed: Makes sampling repeatable.
        eos_token_id: A row ends with one of these, and is then padded. By default the model's own; `[]` for none.
        on_token: Is given each new token as it is chosen, one row after another.
    """
    if not isinstance(program, Program):
        raise InputError(f"generate() takes a compiled program, but got a {type(program).__name__}.")
    settings = Settings.of(program.metadata)
    choose = Sampler(temperature, top_k, top_p, seed)
    endings = list(settings.endings) if eos_token_id is None else np.ravel(eos_token_id).tolist()
    predictor = predictor_for(program)
    sources: Sequence[Array | None]
    if predictor.has_encoder:
        sources = _sources(input_ids, attention_mask)
        given = _decoder_prompts(decoder_input_ids, settings, len(sources))
        prompts = list(given)
    elif decoder_input_ids is not None:
        raise InputError("decoder_input_ids applies only to an encoder-decoder model.")
    else:
        given = _rows_of(input_ids, "input_ids")
        prompts, sources = _unpadded(given, attention_mask), [None] * len(given)
    _check_room(predictor, max(map(len, prompts)), max_new_tokens)

    continuations: list[list[int]] = []
    with _TURNS.setdefault(program, threading.RLock()):
        for prompt, source in zip(prompts, sources, strict=True):
            predictor.begin(source)
            new: list[int] = []
            while len(new) < max_new_tokens and not (new and new[-1] in endings):
                scores = predictor.next_scores(np.concatenate([prompt, np.array(new, np.int64)]))
                new.append(choose(settings.without_banned(scores, is_first=not new)))
                if on_token:
                    on_token(new[-1])
            continuations.append(new)

    padding = settings.padding if settings.padding is not None else next(iter(endings), 0)
    longest = max(map(len, continuations))
    added = np.array([new + [padding] * (longest - len(new)) for new in continuations], np.int64)
    result = np.concatenate([given, added], axis=1)
    return _arrays.converter_for([input_ids])(result[0] if np.ndim(input_ids) == 1 else result)
