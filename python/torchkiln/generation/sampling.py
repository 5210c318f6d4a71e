"""Chooses a token by its score."""

import math

import numpy as np

from torchkiln._arrays import Array
from torchkiln.errors import Error, InputError


class Sampler:
    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if not (isinstance(temperature, int | float | np.number) and 0 <= float(temperature) < math.inf):
            raise InputError(f"temperature is {temperature!r}, but must be a number from 0 up.")
        if top_k is not None and not (isinstance(top_k, int | np.integer) and int(top_k) >= 1):
            raise InputError(f"top_k is {top_k!r}, but must be a whole number from 1 up.")
        if top_p is not None and not (isinstance(top_p, int | float | np.number) and 0 < float(top_p) <= 1):
            raise InputError(f"top_p is {top_p!r}, but must be above 0 and at most 1.")
        if seed is not None and not (isinstance(seed, int | np.integer) and int(seed) >= 0):
            raise InputError(f"seed is {seed!r}, but must be a whole number from 0 up.")
        if temperature == 0 and (top_k, top_p) != (None, None):
            raise InputError("top_k and top_p apply only when sampling. Give a temperature above 0 too.")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._generator = np.random.default_rng(seed)

    def __call__(self, scores: Array) -> int:
        best = int(scores.argmax())
        if not math.isfinite(scores[best]):
            raise Error(f"The model's highest score is {scores[best]}, so no token can be chosen.")
        if self._temperature == 0:
            return best
        tokens = np.arange(len(scores))
        if self._top_k is not None and self._top_k < len(scores):
            tokens = np.argpartition(-scores, self._top_k - 1)[: self._top_k]
        if self._top_p is not None:
            tokens = tokens[np.argsort(-scores[tokens])]
        totals = np.cumsum(np.exp((scores[tokens].astype(np.float64) - scores[best]) / self._temperature))
        if self._top_p is not None:
            totals = totals[: np.searchsorted(totals, self._top_p * totals[-1]) + 1]
        return int(tokens[np.searchsorted(totals, self._generator.random() * totals[-1], side="right")])
