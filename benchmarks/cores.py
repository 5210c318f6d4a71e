"""Checks and times the engine on more and more cores, beside eager."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torchkiln
from torchkiln import _cache, _core
from torchkiln._timing import call_times
from torchkiln.benchmark.results import figure

from benchmarks import zoo

_CORES = _core.default_thread_count()
_THREAD_COUNTS = sorted({min(2**power, _CORES) for power in range(_CORES.bit_length() + 1)})


def _milliseconds(run: Callable[[Any], Any], x: Any) -> float:
    time.sleep(0.05)  # until the threads of what ran before stop spinning
    return float(figure(1e3 * statistics.median(call_times(lambda: run(x), 0.2, least=3))))


@torch.no_grad()
def _cells(name: str, batch_size: int, path: Path) -> Iterator[str]:
    model, x = zoo.build(name), zoo.images(batch_size)
    expected, first = model(x), 0.0
    torchkiln.compile(model, (x,), verify=False).save(path)
    for threads in _THREAD_COUNTS:
        program = torchkiln.load(path, threads)
        torch.testing.assert_close(program(x), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
        torch.set_num_threads(threads)
        ours, theirs = _milliseconds(program, x), _milliseconds(model, x)
        first = first or ours
        yield f"{figure(ours)} ({figure(first / ours)}x) / {figure(theirs)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=zoo.MODELS)
    parser.add_argument("--batch-size", type=int, default=1)
    options = parser.parse_args()
    print(f"Kiln's milliseconds (its speed-up over one thread) / eager's, by threads, on {_cache.cpu_name()}.\n")
    print(f"| Model | {' | '.join(map(str, _THREAD_COUNTS))} |\n|---|{'--:|' * len(_THREAD_COUNTS)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            cells = _cells(name, options.batch_size, Path(folder) / "model.kiln")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
