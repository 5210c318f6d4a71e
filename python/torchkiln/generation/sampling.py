"""Chooses a token by its score."""

import math

import numpy as np

from torchkiln._arrays import Array
from torchkiln.errors import Error, InputError
from torchkiln.generation.settings import Settings


def best_token(scores: Array) -> int:
    best = int(scores.argmax())
    if not math.isfinite(scores[best]):
        raise Error(f"The model's highest score is {scores[best]}, so no token can be chosen.")
    return best


def _entropy(chances: Array) -> float:
    return float(-(chances * np.log(chances)).sum())


def _nucleus(chances: Array, rank: Array, mass: float) -> Array:
    """The fewest places of lowest rank that have this much of the probability."""
    order = np.argsort(rank)
    return order[: np.searchsorted(np.cumsum(chances[order]), mass) + 1]


def candidates(scores: Array, settings: Settings) -> tuple[Array, Array]:
    """The tokens that may be drawn, and their probabilities."""
    tokens = np.arange(len(scores))
    if 0 < settings.top_k < len(scores):
        tokens = np.flatnonzero(scores >= np.partition(scores, -settings.top_k)[-settings.top_k])
    chances = np.exp((scores[tokens].astype(np.float64) - scores[best_token(scores)]) / settings.temperature)

    def keep(places: Array) -> None:
        nonlocal tokens, chances
        tokens, chances = tokens[places], chances[places] / chances[places].sum()

    keep(chances > 0)
    if settings.top_p < 1:
        keep(_nucleus(chances, -chances, settings.top_p))
    if settings.min_p:
        keep(chances >= settings.min_p * chances.max())
    if settings.typical_p < 1:
        keep(_nucleus(chances, np.abs(np.log(chances) + _entropy(chances)), settings.typical_p))
    if 0 < settings.epsilon_cutoff < 1:
        keep(chances >= min(settings.epsilon_cutoff, chances.max()))
    if 0 < (eta := settings.eta_cutoff) < 1:
        keep(chances >= min(eta, math.sqrt(eta) * math.exp(-_entropy(chances)), chances.max()))
    return tokens, chances


class Sampler:
    def __init__(self, settings: Settings, seed: int | None) -> None:
        if seed is not None and not (isinstance(seed, int | np.integer) and int(seed) >= 0):
            raise InputError(f"seed is {seed!r}, but must be a whole number from 0 up.")
        self._settings = settings
        self._generator = np.random.default_rng(seed)

    def __call__(self, scores: Array) -> int:
        if not self._settings.do_sample:
            return best_token(scores)
        tokens, chances = candidates(scores, self._settings)
        totals = np.cumsum(chances)
        return int(tokens[np.searchsorted(totals, self._generator.random() * totals[-1], side="right")])
