"""The process that one back end runs in. It is started as `python -m torchkiln.comparing.worker DESCRIPTOR`."""

import contextlib
import gc
import pickle
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchkiln import _heap
from torchkiln.backends.backend import Job, Runner
from torchkiln.cli.check import as_numpy

_TURN_SECONDS = 0.2
_WARM_UP_CALLS = 3
_WARM_UP_SECONDS = 2.0


def _memory(field: str) -> int | None:
    try:
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])
    except (OSError, IndexError):
        return None


def _forget_peak_memory() -> None:
    """From here on the peak is that of running, not of compiling."""
    gc.collect()
    _heap.release_freed()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _prepare(order: dict[str, Any]) -> tuple[Runner, tuple[Any, ...], dict[str, Any]]:
    with order["problem"].open("rb") as file:  # written a moment ago by the parent, in a folder of its own
        model, calls, rate = pickle.load(file)
    job = Job(
        model, tuple(t.clone() for t in calls[0]), order["threads"], order["folder"], rate or 0.0, order["options"]
    )
    start = time.perf_counter()
    run = order["prepare"](job)
    answers = [[np.array(as_numpy(result)) for result in run(*(tensor.clone() for tensor in calls[0]))]]
    seconds = time.perf_counter() - start
    answers += [[np.array(as_numpy(result)) for result in run(*(t.clone() for t in call))] for call in calls[1:]]
    sizes = [path.stat().st_size for path in job.shipped if path.is_file()]
    return run, calls[0], {"answers": answers, "compile_seconds": seconds, "file_bytes": sum(sizes) if sizes else None}


def _times(run: Runner, inputs: tuple[Any, ...], seconds: float, most: int = 100_000) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or (time.perf_counter() < end and len(times) < most):
        start = time.perf_counter()
        run(*inputs)
        times.append(time.perf_counter() - start)
    return times


def _serve(connection: Connection) -> None:
    baseline = _memory("VmRSS")
    sys.path[:] = connection.recv()
    order = connection.recv()
    torch.set_num_threads(order["threads"])
    torch.set_grad_enabled(False)
    run, inputs, facts = _prepare(order)
    _forget_peak_memory()
    _times(run, inputs, _WARM_UP_SECONDS, _WARM_UP_CALLS)
    connection.send(facts)
    while connection.recv():
        times = _times(run, inputs, _TURN_SECONDS)
        peak = _memory("VmHWM")
        # The first call refills the caches, and counts only if it is the only one.
        connection.send({"times": times[1:] or times, "peak_bytes": peak and baseline and max(peak - baseline, 0)})


def main() -> None:
    warnings.simplefilter("ignore")
    connection = Connection(int(sys.argv[1]))
    try:
        _serve(connection)
    except EOFError:
        pass
    except Exception as error:  # whatever the back end raises is its row
        traceback.print_exc()
        connection.send(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
