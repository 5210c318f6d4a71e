"""Logits processing: the penalties, bans and forced tokens that a generation configuration asks for."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from torchkiln._arrays import Array
from torchkiln.errors import InputError
from torchkiln.generation.settings import Settings


def log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max()
    normalized: Array = shifted - np.log(np.exp(shifted).sum())
    return normalized


def _known(tokens: Iterable[int], scores: Array) -> list[int]:
    return [token for token in tokens if 0 <= token < len(scores)]


def _ends_with(tokens: Array, ending: Sequence[int]) -> bool:
    return len(ending) <= len(tokens) and tokens[len(tokens) - len(ending) :].tolist() == list(ending)


def _penalize(scores: Array, tokens: Array, penalty: float) -> None:
    if penalty != 1:
        seen = _known(tokens.tolist(), scores)
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)


def _completions(tokens: Array, text: Array, size: int) -> list[int]:
    """The tokens that would end `tokens` with an n-gram of `text`."""
    if not 0 < size <= min(len(text), len(tokens) + 1):
        return []
    ngrams = np.lib.stride_tricks.sliding_window_view(text, size)
    return list(ngrams[(ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1), -1])


def force(scores: Array, tokens: Sequence[int]) -> Array:
    """Scores under which only these tokens can be chosen."""
    if len(_known(tokens, scores)) < len(tokens):
        raise InputError(f"The tokens {list(tokens)} are to be forced, but the model has only {len(scores)}.")
    forced = np.full_like(scores, -np.inf)
    forced[list(tokens)] = 0
    return forced


@dataclasses.dataclass(frozen=True)
class Rules:
    """For one row. They apply in the order that `transformers` has, and count a row's padding where it does."""

    settings: Settings
    # The row as it was given, and how many tokens of padding it starts with.
    prompt: Array
    padding: int
    # The encoder's tokens, or else the prompt.
    source: Array
    most_new: int

    def __call__(self, scores: Array, new: Sequence[int]) -> Array:
        """`scores` are for the token after `new`. It may change them."""
        settings, tokens = self.settings, np.concatenate([self.prompt, np.array(new, np.int64)])
        for phrase, bias in settings.sequence_bias:
            if _ends_with(tokens, phrase[:-1]):
                scores[_known(phrase[-1:], scores)] += bias
        _penalize(scores, self.source, 1 / settings.encoder_repetition_penalty)
        _penalize(scores, tokens[self.padding :], settings.repetition_penalty)
        scores[_known(self._banned(tokens), scores)] = -np.inf
        if settings.forced_bos_token_id is not None and len(tokens) == 1:
            scores = force(scores, [settings.forced_bos_token_id])
        if settings.forced_eos_token_id and len(new) == self.most_new - 1:
            scores = force(scores, settings.forced_eos_token_id)
        if settings.remove_invalid_values:
            scores = np.nan_to_num(scores)
        self._favor_ending(scores, len(new))
        scores[_known(settings.suppress_tokens, scores)] = -np.inf
        if len(new) == int(settings.forced_bos_token_id is not None and len(self.prompt) == 1):
            scores[_known(settings.begin_suppress_tokens, scores)] = -np.inf
        return log_softmax(scores) if settings.renormalize_logits else scores

    def _banned(self, tokens: Array) -> list[int]:
        settings = self.settings
        banned = _completions(tokens, tokens, settings.no_repeat_ngram_size)
        banned += _completions(tokens, self.source, settings.encoder_no_repeat_ngram_size)
        for *start, last in settings.bad_words_ids:
            if _ends_with(tokens, start) and (start or last not in settings.eos_token_id):
                banned.append(last)
        least = settings.min_length if settings.min_new_tokens is None else len(self.prompt) + settings.min_new_tokens
        return banned + list(settings.eos_token_id if len(tokens) < least else ())

    def _favor_ending(self, scores: Array, count: int) -> None:
        start, factor = self.settings.exponential_decay_length_penalty or (count, 1)
        for token in _known(self.settings.eos_token_id, scores) if count > start else ():
            if np.isfinite(scores[token]):
                scores[token] += abs(scores[token]) * (factor ** (count - start) - 1)
