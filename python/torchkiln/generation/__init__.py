"""Continues token sequences with a compiled language model. It needs no PyTorch."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchkiln import _arrays
from torchkiln._arrays import Array
from torchkiln.errors import InputError
from torchkiln.generation import prompts
from torchkiln.generation.beams import beam_search
from torchkiln.generation.predictors import Predictor, predictor_for
from torchkiln.generation.prompts import Row
from torchkiln.generation.rules import Rules, force, log_softmax
from torchkiln.generation.sampling import Sampler, best_token
from torchkiln.generation.settings import Settings, settings_for
from torchkiln.program import Program

_USUAL_NEW_TOKENS = 50
# A generation is many calls, so the program's own turns would not keep two of them apart.
_TURNS: weakref.WeakKeyDictionary[Program, Any] = weakref.WeakKeyDictionary()


def _most_new(settings: Settings, prompt: int) -> int:
    if settings.max_new_tokens is not None:
        return settings.max_new_tokens
    if settings.max_length is None:
        return _USUAL_NEW_TOKENS
    if settings.max_length <= prompt:
        raise InputError(
            f"The prompt has {prompt} tokens, and max_length is {settings.max_length}. Give max_new_tokens."
        )
    return settings.max_length - prompt


def _check_room(predictor: Predictor, prompt: int, new: int) -> None:
    # The last token is never read back.
    if predictor.limit is not None and prompt + new - 1 > predictor.limit:
        raise InputError(f"{prompt} tokens and {new} new ones do not fit: {predictor.limit_text}, or ask for fewer.")


def _continuation(
    predictor: Predictor, prompt: Array, rules: Rules, choose: Sampler, on_token: Callable[[int], Any]
) -> list[int]:
    def scores_after(new: Sequence[int]) -> Array:
        _check_room(predictor, len(prompt), len(new) + 1)
        return predictor.next_scores(np.concatenate([prompt, np.array(new, np.int64)])).astype(np.float32)

    if rules.settings.num_beams > 1:
        best = beam_search(lambda new: rules(log_softmax(scores_after(new)), new), rules.settings, rules.most_new)
        for token in best:
            on_token(token)
        return best
    new: list[int] = []
    while len(new) < rules.most_new and not (new and new[-1] in rules.settings.eos_token_id):
        new.append(choose(rules(scores_after(new), new)))
        on_token(new[-1])
    return new


def _detected_language(predictor: Predictor, settings: Settings) -> int:
    scores = predictor.next_scores(np.array([settings.decoder_start_token_id], np.int64))
    return best_token(scores + force(scores, settings.language_token_ids))


def _joined(rows: Sequence[Row], continuations: Sequence[list[int]], settings: Settings) -> Array:
    padding = settings.pad_token_id if settings.pad_token_id is not None else next(iter(settings.eos_token_id), 0)
    longest = max(map(len, continuations))
    added = np.array([new + [padding] * (longest - len(new)) for new in continuations], np.int64)
    return np.concatenate([np.stack([row.given for row in rows]), added], axis=1)


def generate(
    program: Program,
    input_ids: Any,
    max_new_tokens: int | None = None,
    *,
    attention_mask: Any = None,
    decoder_input_ids: Any = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    on_token: Callable[[int], Any] | None = None,
    **options: Any,
) -> Any:
    """Gives each row of `input_ids` with its continuation, as int64 of the same kind and rank.

    What the call leaves out comes from the model's generation configuration. Earlier calls play no part: to go on
    with a conversation, pass all of it, and what the program's cache already holds is not computed again.

    Args:
        program: A language model from `torchkiln.compile` or `torchkiln.load`.
        input_ids: The prompt, as [length] or [batch, length]. For an encoder-decoder model it is the encoder's input,
            which may be features, and the result is the decoder's tokens.
        max_new_tokens: The most tokens to add to each row. By default the model's own limit, or else 50.
        attention_mask: Zero where `input_ids` is padding.
        decoder_input_ids: How an encoder-decoder model's result starts. By default, as the model says.
        temperature: Zero takes the likeliest token; more samples.
        top_k: Samples only from this many of the likeliest tokens; 0 for all.
        top_p: Samples only from the fewest likeliest tokens that have this much of the probability.
        seed: Makes sampling repeatable.
        eos_token_id: A row ends with one of these, and is then padded. `[]` for none.
        on_token: Is given each new token once it is chosen, one row after another.
        options: Others of `transformers.GenerationConfig`, such as `num_beams`. None takes away the model's own.
    """
    if not isinstance(program, Program):
        raise InputError(f"generate() takes a compiled program, but got a {type(program).__name__}.")
    named: dict[str, Any] = {"max_new_tokens": max_new_tokens, "eos_token_id": eos_token_id}
    named |= {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    settings = settings_for(
        program.metadata, options | {key: value for key, value in named.items() if value is not None}
    )
    choose, predictor = Sampler(settings, seed), predictor_for(program, settings)
    if predictor.has_encoder:
        sources = prompts.sources(input_ids, attention_mask, settings)
        rows = prompts.decoder_prompts(decoder_input_ids, settings, len(sources))
    elif decoder_input_ids is not None:
        raise InputError("decoder_input_ids applies only to an encoder-decoder model.")
    else:
        sources = rows = prompts.prompts(input_ids, attention_mask, settings)
    most_new = _most_new(settings, len(rows[0].given))
    # A model's own limit is often far past the cache's length, and seldom reached.
    _check_room(predictor, max(len(row.unpadded) for row in rows), 1 if max_new_tokens is None else most_new)

    continuations = []
    with _TURNS.setdefault(program, threading.RLock()):
        for row, source in zip(rows, sources, strict=True):
            predictor.begin(source.unpadded if predictor.has_encoder else None)
            if predictor.has_encoder and decoder_input_ids is None and settings.language_token_ids:
                row.given[1] = _detected_language(predictor, settings)
            source_tokens = source.given if source.given.dtype == np.int64 else np.zeros(0, np.int64)
            rules = Rules(settings, row.given, int(row.kept.argmax()), source_tokens, most_new)
            continuations.append(_continuation(predictor, row.unpadded, rules, choose, on_token or (lambda _: None)))
    result = _joined(rows, continuations, settings)
    return _arrays.converter_for([input_ids])(result[0] if np.ndim(input_ids) == 1 else result)
