"""The process that one back end runs in."""

import contextlib
import functools
import gc
import os
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchkiln import _heap
from torchkiln._timing import call_times
from torchkiln.backends.backend import Job, Runner
from torchkiln.verify.arrays import as_numpy

_TURN_SECONDS = 0.2
_WARM_UP_CALLS = 3
_WARM_UP_SECONDS = 2.0
# After two calls this long, another would warm nothing up.
_LONG_CALL_SECONDS = 5.0


def _memory(field: str, processes: Sequence[int]) -> int:
    """Zero if the system does not say."""
    try:
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in processes]
        return sum(1024 * int(status.partition(f"{field}:")[2].split()[0]) for status in statuses)
    except (OSError, IndexError):
        return 0


def _forget_peak_memory(processes: Sequence[int]) -> None:
    """From here on the peak is that of running, not of compiling."""
    gc.collect()
    _heap.release_freed()
    with contextlib.suppress(OSError):
        for pid in processes:
            Path(f"/proc/{pid}/clear_refs").write_text("5")


def _answer(run: Runner, call: tuple[Any, ...]) -> tuple[list[Any], float]:
    """The results, and the seconds that they took."""
    start = time.perf_counter()
    results = [np.array(as_numpy(result)) for result in run(*(tensor.clone() for tensor in call))]
    return results, time.perf_counter() - start


def _prepare(request: dict[str, Any]) -> tuple[Callable[[], object], dict[str, Any]]:
    with request["case"].open("rb") as file:  # written a moment ago by the parent, in a folder of its own
        model, calls, rate = pickle.load(file)
    inputs, artifacts = tuple(tensor.clone() for tensor in calls[0]), request["artifacts"]
    job = Job(
        model, inputs, request["threads"], request["folder"], rate or 0.0, request["options"], artifacts=artifacts
    )
    start = time.perf_counter()
    run = request["prepare"](job)
    preparing = time.perf_counter() - start
    answers, seconds = zip(*(_answer(run, call) for call in calls), strict=True)
    reused = artifacts and artifacts.reused_seconds
    sizes = [path.stat().st_size for path in job.shipped if path.is_file()]
    return (
        functools.partial(run, *calls[0]),
        {
            "answers": answers,
            "processes": [os.getpid(), *job.processes],
            "call_seconds": min(seconds),
            "compile_seconds": preparing + seconds[0] + (reused or 0),
            "reused": reused is not None,
            "file_bytes": sum(sizes) if sizes else None,
        },
    )


def _serve_requests(connection: Connection) -> None:
    baseline = _memory("VmRSS", [os.getpid()])
    request = connection.recv()
    # This process is killed, so what libraries unpack must lie where the parent clears up. Python's own choice is
    # settled first, since Inductor's cache goes by it.
    tempfile.gettempdir()
    os.environ["TMPDIR"] = os.fspath(request["folder"])
    torch.set_num_threads(request["threads"])
    torch.set_grad_enabled(False)
    call, facts = _prepare(request)
    _forget_peak_memory(facts["processes"])
    if facts["call_seconds"] < _LONG_CALL_SECONDS:
        call_times(call, _WARM_UP_SECONDS, most=_WARM_UP_CALLS)
    connection.send(facts)
    while connection.recv():
        times = call_times(call, _TURN_SECONDS)
        peak = _memory("VmHWM", facts["processes"])
        # The first call refills the caches, and counts only if it is the only one.
        connection.send({"times": times[1:] or times, "peak_bytes": max(peak - baseline, 0) if peak else None})


def serve(connection: Connection) -> None:
    try:
        _serve_requests(connection)
    except EOFError:
        pass
    except (Exception, SystemExit) as error:  # whatever the back end raises is its row
        traceback.print_exc()
        connection.send(f"{type(error).__name__}: {error}")
