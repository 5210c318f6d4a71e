"""Beam search for one row."""

from collections.abc import Callable, Sequence

import numpy as np

from torchkiln._arrays import Array
from torchkiln.generation.sampling import best_token
from torchkiln.generation.settings import Settings

# A score, and the new tokens that have it.
Beam = tuple[float, list[int]]


def _best_extensions(beams: list[Beam], log_chances: Callable[[Sequence[int]], Array], count: int) -> list[Beam]:
    extensions = []
    # Neighbours in this order share the longest starts, which a KV cache does not read again.
    for total, new in sorted(beams, key=lambda beam: beam[1]):
        totals = log_chances(new).astype(np.float64) + total
        best_token(totals)  # refuses scores that are not finite
        best = np.argpartition(-totals, min(count, len(totals)) - 1)[:count]
        extensions += [(float(totals[token]), [*new, int(token)]) for token in best if totals[token] > -np.inf]
    return sorted(extensions, key=lambda beam: -beam[0])[:count]


def beam_search(log_chances: Callable[[Sequence[int]], Array], settings: Settings, most_new: int) -> list[int]:
    """`log_chances` scores the token after some new ones."""
    width, endings, penalty = settings.num_beams, settings.eos_token_id, settings.length_penalty
    beams: list[Beam] = [(0.0, [])]
    finished: list[Beam] = []
    for length in range(1, most_new + 1):
        # Enough that `width` of them go on, even if every beam's likeliest tokens end it.
        extensions = _best_extensions(beams, log_chances, max(2, 1 + len(endings)) * width)
        ended = [beam for beam in extensions[:width] if beam[1][-1] in endings or length == most_new]
        finished += [(total / length**penalty, new) for total, new in ended]
        finished = sorted(finished, key=lambda beam: -beam[0])[:width]
        beams = [beam for beam in extensions if beam[1][-1] not in endings][:width]
        if not beams:
            break
        best_length = most_new if settings.early_stopping == "never" and penalty > 0 else length
        can_improve = len(finished) < width or beams[0][0] / best_length**penalty > finished[-1][0]
        if not can_improve or (len(finished) == width and settings.early_stopping is True):
            break
    return finished[0][1] if finished else []
