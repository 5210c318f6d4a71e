"""Checks the contenders of one case, and times them in turns."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.worker import Failure, Worker

TURN_SECONDS = 0.1
FLOAT32_TOLERANCE = 1e-4
_BUSY_SAMPLES = 5


@dataclass(frozen=True)
class Settings:
    threads: int
    slow_peers: bool = False


@dataclass
class Trial:
    """A contender that is ready to be timed."""

    work: Callable[[], Any]
    # How far it is from PyTorch, in its section's own measure.
    error: float
    is_right: bool
    facts: dict[str, float] = field(default_factory=dict)
    # Whether `work` gives its own seconds, as another runtime's benchmark program does.
    times_itself: bool = False


# It is called in the contender's own process.
Contender = Callable[[], Trial]


@dataclass
class Result:
    # "ok", "wrong", "failed" or "missing".
    status: str = "ok"
    note: str = ""
    error: float = 0.0
    facts: dict[str, float] = field(default_factory=dict)
    # From the start of its process to its checked result.
    ready_seconds: float = 0.0
    # What loading and running added to its process's resident memory.
    peak_bytes: int = 0
    # Each round's median call.
    seconds: list[float] = field(default_factory=list)
    # After how many of its turns something else was using the CPU.
    disturbed_turns: int = 0


# By contender. The name of one that runs on Kiln's engine starts with "Kiln", and all others are peers.
Race = dict[str, Result]


def checked(work: Callable[[], Any], expected: Any) -> Trial:
    """For float32. `work` gives a sequence, whose first item is compared."""
    got = np.asarray(work()[0])
    error = float(np.abs(got - expected).max() / np.abs(expected).max()) if got.shape == expected.shape else np.inf
    return Trial(work, error, error <= FLOAT32_TOLERANCE)


def resident_bytes(kind: str = "VmRSS") -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{kind}:")[2].split()[0])


def _turn(work: Callable[[], Any]) -> float:
    times: list[float] = []  # not by Kiln's own helper, since a peer's process must not import Kiln
    end = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end:
        work()
        times.append(time.perf_counter() - start)
    # The first call refills the caches, and counts only if it is the only one.
    return statistics.median(times[1:] or times)


def _steps(contender: Contender) -> Iterator[Result]:
    before, start = resident_bytes(), time.perf_counter()
    trial = contender()
    result = Result("ok" if trial.is_right else "wrong", "", trial.error, trial.facts, time.perf_counter() - start)
    while True:
        result.peak_bytes = resident_bytes("VmHWM") - before
        yield result
        result.seconds.append(trial.work() if trial.times_itself else _turn(trial.work))


def disturbed_share(race: Race) -> float:
    turns = sum(len(result.seconds) for result in race.values())
    return sum(result.disturbed_turns for result in race.values()) / max(turns, 1)


def _is_machine_busy() -> bool:
    """For when every worker is stopped. A process that only wakes for a moment does not count."""
    for _ in range(_BUSY_SAMPLES):
        time.sleep(0.003)
        if Path("/proc/loadavg").read_text().split()[3].startswith("1/"):
            return False
    return True


def run(contenders: Mapping[str, Contender], rounds: int, fresh: bool = False) -> Race:
    """They get ready one at a time, and then each has a turn in every round."""
    race: Race = {}
    workers: dict[str, Worker] = {}

    def advance(name: str) -> None:
        try:
            result = workers[name].ask()
            result.disturbed_turns = race[name].disturbed_turns + _is_machine_busy() if name in race else 0
            race[name] = result
        except Failure as failure:
            race[name] = Result(failure.status, failure.note)
            workers.pop(name).close()

    try:
        for name, contender in contenders.items():
            workers[name] = Worker(functools.partial(_steps, contender), fresh)
            advance(name)
        for _ in range(rounds):
            for name in list(workers):
                advance(name)
    finally:
        for worker in workers.values():
            worker.close()
    return race
