"""Checks and times the GPU back ends against eager, and the engine on more and more cores.

Compiling takes most of the time, so several models are prepared at once. They are then timed one at a time.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torchkiln
import zoo
from torchkiln import _core, backends
from torchkiln.benchmark import Report

_MODELS = [name.partition(":")[2] for name in Path(__file__).with_name("eight_models.txt").read_text().split()]
_CORES = _core.default_thread_count()
_THREAD_COUNTS = sorted({min(2**power, _CORES) for power in range(_CORES.bit_length() + 1)})
_CORES_PER_MODEL = 2
_ROUNDS = 3

# For each number of threads, the milliseconds of the engine and of eager.
Scaling = dict[int, tuple[float, float]]


def _milliseconds(run: Callable[[Any], Any], x: Any) -> float:
    time.sleep(0.05)  # until the threads of what ran before stop spinning
    run(x)
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.2:
        start = time.perf_counter()
        run(x)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@torch.no_grad()
def _scaling(model: Any, path: Path, x: Any) -> Scaling:
    expected, found = model(x), {}
    for threads in _THREAD_COUNTS:
        program = torchkiln.load(path, threads)
        torch.testing.assert_close(program(x), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
        torch.set_num_threads(threads)
        found[threads] = _milliseconds(program, x), _milliseconds(model, x)
    return found


def _measure(name: str, options: argparse.Namespace, all_prepared: Any, machine: Any) -> tuple[Report, Scaling]:
    torch.set_num_threads(_CORES_PER_MODEL)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as held:
        has_waited = False

        def wait_for_the_machine(report: Report | None = None) -> None:
            nonlocal has_waited
            if not has_waited and not (report and any(row.status in ("waiting", "preparing") for row in report.rows)):
                has_waited = True
                all_prepared.wait()
                held.enter_context(machine)

        held.callback(lambda: has_waited or all_prepared.wait())  # a failure must not hold the others up
        model, x, path = zoo.build(name), zoo.images(options.batch_size), Path(folder) / "model.kiln"
        torchkiln.compile(model, (x,), threads=_CORES_PER_MODEL).save(path)
        settings = {"threads": _CORES_PER_MODEL, "rounds": _ROUNDS, "timeout": options.timeout, "name": name}
        report = torchkiln.compare(model, (x,), backends=options.backends, on_progress=wait_for_the_machine, **settings)
        print(f"{report}\n")
        return report, _scaling(model, path, x)


def _measure_all(options: argparse.Namespace) -> list[tuple[Report, Scaling]]:
    context, at_once = multiprocessing.get_context("spawn"), max(1, _CORES // _CORES_PER_MODEL)
    found = []
    with context.Manager() as shared:
        for start in range(0, len(options.models), at_once):
            names = options.models[start : start + at_once]
            turns = shared.Barrier(len(names)), shared.Lock()
            with ProcessPoolExecutor(len(names), context) as pool:
                found += [job.result() for job in [pool.submit(_measure, name, options, *turns) for name in names]]
    return found


def _print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"{title}\n\n| Model | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n", end="\n\n")


def main() -> int:
    on_gpu = {backend.name: backend.why_not() for backend in backends.all_backends() if backend.device == "cuda"}
    ready = [name for name, reason in on_gpu.items() if not reason]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS)
    parser.add_argument("--backends", nargs="*", default=ready, help="by default, the GPU's that are installed")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=180, help="seconds for each back end to prepare a model")
    options = parser.parse_args()
    print(*(f"{name} is not run: {reason}\n" for name, reason in on_gpu.items() if reason), sep="")

    found = _measure_all(options)
    reports = [report for report, _ in found]
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    _print_table(
        f"Milliseconds on {gpu} with PyTorch {torch.__version__}, copies to and from the GPU included.",
        options.backends,
        (
            [r.model, *(r[b].cell("median ms" if r[b].status == "ok" else "status") for b in options.backends)]
            for r in reports
        ),
    )
    _print_table(
        f"Milliseconds of the engine (and of eager) by the number of threads, on {reports[0].cpu}.",
        list(map(str, _THREAD_COUNTS)),
        ([r.model, *(f"{ours:.3g} ({theirs:.3g})" for ours, theirs in scaling.values())] for r, scaling in found),
    )
    return any(report[name].status != "ok" for report in reports for name in options.backends)


if __name__ == "__main__":
    sys.exit(main())
