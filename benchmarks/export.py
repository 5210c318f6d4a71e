"""Kiln's exporters against `torch.onnx.export` and iree-turbine, from the same ExportedProgram.

An export is timed up to a closed .onnx or .mlir file. iree-compile then optimises both alike, and the two files
take turns in the same runtime.
"""

import argparse
import functools
import gc
import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paired
import torchkiln
from torchkiln._cache import cpu_name
from torchkiln.exporting import onnx_runner
from torchkiln.exporting.iree_compiler import CompilerOptions, compile_mlir

_COMPILE_SECONDS = 1800
# The stock route's vit_b_16 needs more stack than IREE gives a worker.
_STACK_BYTES = 2**20
_STOCK_FLAGS = ("--iree-input-type=auto", f"--iree-llvmcpu-stack-allocation-limit={_STACK_BYTES // 2}")


def _routes(program: Any, folder: Path) -> dict[str, tuple[paired.Work, paired.Work]]:
    import torch
    from iree.turbine import aot

    def stock_mlir() -> None:
        # It applies its decompositions only to a module, and compiles nothing without them.
        aot.export(program.run_decompositions(aot.current_aot_decompositions())).save_mlir(folder / "stock.mlirbc")

    return {
        "onnx": (
            lambda: torchkiln.export(program, folder / "kiln.onnx"),
            lambda: torch.onnx.export(program, (), folder / "stock.onnx", dynamo=True, verbose=False),
        ),
        "mlir": (lambda: torchkiln.export(program, folder / "kiln.mlir", external_data=True), stock_mlir),
    }


@functools.cache
def _warm_up() -> None:
    """Each exporter loads much of its code on first use."""
    import torch

    program = torch.export.export(torch.nn.Conv2d(2, 2, 1).eval(), (torch.ones(1, 2, 2, 2),))
    with tempfile.TemporaryDirectory() as folder:
        for ours, theirs in _routes(program, Path(folder)).values():
            ours()
            theirs()


def _cell(times: paired.Times, unit: float) -> str:
    ours, theirs, ratio = paired.summary(times)
    return f"{ratio:.2f} ({ours / unit:.3g} / {theirs / unit:.3g})"


def export(folder: Path, options: argparse.Namespace) -> list[str]:
    import torch
    import zoo

    _warm_up()
    model, x = zoo.build(folder.name), zoo.images(1)
    np.savez(folder / "example.npz", x=x.numpy(), expected=model(x).detach().numpy())
    cells = []
    for kind, (ours, theirs) in _routes(torch.export.export(model, (x,)), folder).items():
        times: paired.Times = []
        while len(times) < options.rounds and sum(map(sum, times)) < options.export_seconds:
            for old in folder.glob(f"*.{kind}*"):
                old.unlink()
            gc.collect()
            times.append((paired.seconds(ours), paired.seconds(theirs)))
        cells.append(_cell(times, 1))
    return cells


def compile_both(folder: Path, options: argparse.Namespace) -> list[str]:
    """A .vmfb file that is there already is kept."""
    for source, flags in (("kiln.mlir", ()), ("stock.mlirbc", _STOCK_FLAGS)):
        if not (target := (folder / source).with_suffix(".vmfb")).exists():
            compile_mlir(
                folder / source, target, CompilerOptions(compile_timeout=_COMPILE_SECONDS, compiler_flags=flags)
            )
    return []


def _in_iree(path: Path, threads: int) -> onnx_runner.Session:
    import iree.runtime as runtime

    runtime.flags.parse_flags(f"--task_topology_group_count={threads}", f"--task_worker_stack_size={_STACK_BYTES}")
    module = runtime.load_vm_flatbuffer_file(os.fspath(path), driver="local-task" if threads > 1 else "local-sync")
    function = module["main" if path.stem == "stock" else "forward"]
    return lambda inputs: [np.array(function(*inputs).to_host())]


_RUNTIMES: dict[str, tuple[str, Callable[[Path, int], onnx_runner.Session]]] = {
    "onnxruntime": (".onnx", onnx_runner.onnxruntime_session),
    "openvino": (".onnx", onnx_runner.openvino_session),
    "iree": (".vmfb", _in_iree),
}


def inference(folder: Path, options: argparse.Namespace) -> list[str]:
    example, cells = dict(np.load(folder / "example.npz")), []
    for runtime in options.runtimes:
        suffix, load = _RUNTIMES[runtime]
        ours, theirs = (
            functools.partial(load(folder / f"{stem}{suffix}", options.threads), [example["x"]])
            for stem in ("kiln", "stock")
        )
        error = np.abs(ours()[0] - example["expected"]).max() / np.abs(example["expected"]).max()
        if not error <= 1e-4:
            raise SystemExit(f"{folder.name}: Kiln's file is wrong in {runtime}, by {error}")
        cells.append(_cell(paired.in_turns(ours, theirs, options.rounds), 1e-3))
    return cells


_STAGES = {"export": export, "compile": compile_both, "inference": inference}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=paired.MODELS)
    parser.add_argument("--only", choices=_STAGES, help="with --keep, one stage of the three")
    parser.add_argument("--runtimes", nargs="*", choices=_RUNTIMES, default=list(_RUNTIMES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--export-seconds", type=float, default=4, help="no round of exports starts after this long")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the files here for the next stage")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    stages = [options.only] if options.only else list(_STAGES)
    titles = {"export": ["To ONNX, s", "To MLIR, s"], "inference": [f"{name}, ms" for name in options.runtimes]}
    columns = [title for stage in stages for title in titles.get(stage, [])]
    print(f"{cpu_name()}, batch 1, {options.threads} threads. Each cell is the speed-up (Kiln / stock).\n")
    print(f"| {' | '.join(['Model', *columns])} |\n|---|{'--:|' * len(columns)}")
    for name in options.models:
        with tempfile.TemporaryDirectory() as temporary:
            folder = (options.keep or Path(temporary)) / name
            folder.mkdir(parents=True, exist_ok=True)
            cells = [cell for stage in stages for cell in _STAGES[stage](folder, options)]
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
