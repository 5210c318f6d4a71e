"""Checks each GPU back end against eager on the CPU, and times it.

Compiling takes most of the time, so several pairs of a model and a back end are prepared at once. They are then timed
one at a time, while nothing else runs. The exit status is 1 unless every pair was right, and in time.
"""

import argparse
import contextlib
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torchkiln import BackendError, Method, _core, backends
from torchkiln.benchmark import Report, Row
from torchkiln.benchmark.case import Case, make_case
from torchkiln.benchmark.process import Launcher
from torchkiln.benchmark.results import BASELINE, figure
from torchkiln.benchmark.runner import Comparison
from torchkiln.benchmark.settings import Settings, choose_backends

from benchmarks import zoo

_ON_GPU = "eager_cuda"
_THREADS = 2
_ROUNDS = 2
# Allowances for one pair: a CUDA context with a compiler's workspace, and its turns.
_GPU_BYTES = 3 * 2**30
_TIMING_SECONDS = 1.5

# A back end, and a model.
Pair = tuple[str, str]


def _room() -> int:
    """For how many pairs at once."""
    cores = _core.default_thread_count()
    return max(1, min(cores, torch.cuda.mem_get_info()[0] // _GPU_BYTES)) if torch.cuda.is_available() else cores


def _measure(
    pairs: Sequence[Pair], cases: dict[str, Case], launcher: Launcher, timeout: float
) -> Iterator[tuple[Pair, Report | str]]:
    """A string says why there is no report."""
    settings = Settings(_THREADS, 0.0, None, _ROUNDS, timeout, {}, None)
    with contextlib.ExitStack() as held:
        comparisons = [
            held.enter_context(
                contextlib.closing(Comparison(model, cases[model], choose_backends([name], False), settings, launcher))
            )
            for name, model in pairs
        ]
        with ThreadPoolExecutor(len(pairs)) as pool:
            preparations = [pool.submit(comparison.prepare) for comparison in comparisons]
        for pair, comparison, preparation in zip(pairs, comparisons, preparations, strict=True):
            try:
                preparation.result()
                yield pair, comparison.measure()
            except BackendError as error:
                yield pair, str(error)


def _measure_all(options: argparse.Namespace, end: float) -> dict[Pair, Row]:
    pairs = list(itertools.product(options.backends, options.models))
    rows = {pair: Row(pair[0], "timed out", "no time was left to start it") for pair in pairs}
    with contextlib.closing(Launcher(_THREADS)) as launcher:
        example = Method((zoo.images(options.batch_size),))
        cases = {model: make_case(zoo.build(model), example, False, None) for model in options.models}
        for start in range(0, len(pairs), options.at_once):
            batch = pairs[start : start + options.at_once]
            if (left := end - time.monotonic() - _TIMING_SECONDS * len(batch)) < 1:
                break
            for (name, model), report in _measure(batch, cases, launcher, min(options.timeout, left)):
                if isinstance(report, Report):
                    rows[name, model], rows[BASELINE, model] = report[name], report[BASELINE]
                else:
                    rows[name, model] = Row(name, "failed", report)
                row = rows[name, model]
                facts = (f"{column} {row.cell(column)}" for column in ("error", "compile s") if row.cell(column))
                print(f"{name} on {model}: {', '.join([row.status, *facts])}", flush=True)
    return rows


def _cell(row: Row | None, baseline: Row | None) -> str:
    if row is None or row.status != "ok" or not row.median_ms:
        return row.status if row else ""
    if baseline is None or baseline is row or baseline.status != "ok" or not baseline.median_ms:
        return figure(row.median_ms)
    return f"{figure(row.median_ms)} ({figure(baseline.median_ms / row.median_ms)}x)"


def _print_table(rows: dict[Pair, Row], models: Sequence[str], names: Sequence[str]) -> None:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    baseline = _ON_GPU if _ON_GPU in names else BASELINE
    columns = list(dict.fromkeys([BASELINE, baseline, *names]))
    print(f"\nMilliseconds (the speed-up over {baseline}) on {gpu} with PyTorch {torch.__version__}.")
    print(f"They include copies to and from the GPU. {BASELINE} runs on {_THREADS} threads of the CPU.\n")
    print(f"| Model | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for model in models:
        cells = (_cell(rows.get((name, model)), rows.get((baseline, model))) for name in columns)
        print(f"| {model} | {' | '.join(cells)} |")


def main() -> int:
    start = time.monotonic()
    on_gpu = {backend.name: backend.why_not() for backend in backends.all_backends() if backend.device == "cuda"}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=zoo.MODELS)
    add("--backends", nargs="+", default=[name for name in on_gpu if not on_gpu[name]], help="default: the GPU's")
    add("--batch-size", type=int, default=1)
    add("--at-once", type=int, default=_room(), help="pairs to prepare (default: as cores and GPU memory allow)")
    add("--timeout", type=float, default=180, help="seconds for a pair to be prepared (default: 180)")
    add("--seconds", type=float, default=540, help="for the whole run (default: 540)")
    options = parser.parse_args()
    print(*(f"{name} is not run: {reason}\n" for name, reason in on_gpu.items() if reason), sep="")
    if not options.backends:
        return 1

    rows = _measure_all(options, start + options.seconds)
    _print_table(rows, options.models, options.backends)
    faults = [
        f"{name} on {model}: {row.status}, {row.note}" for (name, model), row in rows.items() if row.status != "ok"
    ]
    print("", *faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
