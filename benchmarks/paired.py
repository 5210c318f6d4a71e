"""Times Kiln and one peer in turns, in this process: for the benchmarks of exporters and of the files they write."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODELS = [line.partition(":")[2] for line in Path(__file__).with_name("eight_models.txt").read_text().split()]

_TURN_SECONDS = 0.1
# Long enough for the last runtime's threads to stop spinning.
_REST_SECONDS = 0.04

Work = Callable[[], Any]
# Kiln's seconds and the peer's, in each round.
Times = list[tuple[float, float]]


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _turn(work: Work) -> float:
    time.sleep(_REST_SECONDS)
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        times.append(seconds(work))
    # The first call refills the caches, and counts only if it is the only one.
    return statistics.median(times[1:] or times)


def in_turns(ours: Work, theirs: Work, rounds: int) -> Times:
    ours()
    theirs()
    return [(_turn(ours), _turn(theirs)) for _ in range(rounds)]


def summary(times: Times) -> tuple[float, float, float]:
    """The medians of Kiln's seconds, of the peer's, and of the speed-up."""
    ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
    return ours, theirs, statistics.median(theirs / ours for ours, theirs in times)
