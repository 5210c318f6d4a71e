"""Times contenders in turns, each in its own process, so that they share the machine's moods but not its cores."""

import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

MODELS = [
    "vgg16",
    "alexnet",
    "mobilenet_v2",
    "efficientnet_b0",
    "resnet18",
    "vit_b_16",
    "vit_tiny_patch16_224",
    "mobilevit_s",
]

# Called in the contender's process; returns the work to time.
Setup = Callable[[], Callable[[], Any]]

_TURN_SECONDS = 0.25
# Long enough for the last contender's threads to stop spinning.
_REST_SECONDS = 0.06


@dataclass
class Measurement:
    first_result: Any
    seconds_to_first_result: float
    peak_bytes: int = 0
    # The median call of each turn.
    turns: list[float] = field(default_factory=list)

    @property
    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.turns)


def _peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def _serve(setup: Setup, connection: Connection) -> None:
    start = time.perf_counter()
    work = setup()
    connection.send((work(), time.perf_counter() - start))
    while connection.recv():
        times: list[float] = []
        while sum(times) < _TURN_SECONDS:
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        # The first call refills the caches, and counts only if it is the only one.
        connection.send(statistics.median(times[1:] or times))
    connection.send(_peak_bytes())


def _take_turns(connections: Mapping[str, Connection], rounds: int) -> dict[str, list[float]]:
    turns: dict[str, list[float]] = {name: [] for name in connections}
    for _ in range(rounds):
        for name, connection in connections.items():
            time.sleep(_REST_SECONDS)
            connection.send(True)
            turns[name].append(connection.recv())
    return turns


def compete(setups: Mapping[str, Setup], rounds: int) -> dict[str, Measurement]:
    context = multiprocessing.get_context("spawn")
    connections, measurements = {}, {}
    for name, setup in setups.items():
        connections[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(setup, theirs)).start()
        theirs.close()
        measurements[name] = Measurement(*connections[name].recv())
    for name, turns in _take_turns(connections, rounds).items():
        measurements[name].turns = turns
    for name, connection in connections.items():
        connection.send(False)
        measurements[name].peak_bytes = connection.recv()
    for child in multiprocessing.active_children():
        child.join()
    return measurements


def speed_up(ours: Measurement, peers: Iterable[Measurement]) -> float:
    """Over the fastest peer: the median, across rounds, of its time over ours."""
    fastest = min(peers, key=lambda peer: peer.milliseconds)
    return statistics.median(theirs / mine for theirs, mine in zip(fastest.turns, ours.turns, strict=True))


def geometric_mean(ratios: list[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, ratios)))


def cpu_name() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    return f"{facts.get('model name', 'unknown CPU')} (family {facts.get('cpu family', '?')})"
