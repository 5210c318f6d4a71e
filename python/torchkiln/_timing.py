"""Times repeated calls."""

import time
from collections.abc import Callable


def call_times(call: Callable[[], object], seconds: float, least: int = 1, most: int = 100_000) -> list[float]:
    """The seconds of each call, for as many as fit in `seconds`."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < least or (time.perf_counter() < end and len(times) < most):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
