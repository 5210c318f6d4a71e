"""Kiln's exporters against `torch.onnx.export` and iree-turbine, from the same ExportedProgram.

An export is timed as the process's CPU time up to the .onnx or .mlir file; iree-compile is timed apart, with the same
flags for both. The two files then take turns in the same runtime.
"""

import argparse
import contextlib
import functools
import gc
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import inference
import numpy as np
import rounds
import torchkiln
from torchkiln.exporting.iree_compiler import CompilerOptions, compile_mlir

_COMPILE_SECONDS = 1800


def iree(stem: Path, threads: int) -> inference.Work:
    import iree.runtime as runtime

    runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    driver = "local-task" if threads > 1 else "local-sync"
    module = runtime.load_vm_flatbuffer_file(os.fspath(stem.with_suffix(".vmfb")), driver=driver)
    function = module["main" if stem.name == "stock" else "forward"]
    x = np.load(stem.with_suffix(".npz"))["x"]
    return lambda: np.array(function(x).to_host())


RUNTIMES = {"onnxruntime": inference.onnxruntime, "openvino": inference.openvino, "iree": iree}


def cpu_seconds(work: Callable[[], Any]) -> float:
    gc.collect()
    before = os.times()
    start = time.process_time()
    work()
    return time.process_time() - start + sum(os.times()[2:4]) - sum(before[2:4])


def write_files(name: str, folder: Path) -> dict[str, float]:
    """The time of each step. A step whose time is in the folder already is not repeated."""
    record = folder / "seconds.json"
    seconds: dict[str, float] = json.loads(record.read_text()) if record.exists() else {}

    @functools.cache
    def program() -> Any:
        import onnxscript  # noqa: F401  # no import is part of a time
        import torch
        import zoo
        from iree.turbine import aot  # noqa: F401

        model, x = zoo.build(name), zoo.images(1)
        for stem in ("kiln", "stock"):
            np.savez(folder / f"{stem}.npz", x=x.numpy(), expected=model(x).detach().numpy())
        return torch.export.export(model, (x,))

    def stock_onnx() -> None:
        import torch

        torch.onnx.export(program(), (), folder / "stock.onnx", dynamo=True, verbose=False)

    def stock_mlir() -> None:
        from iree.turbine import aot

        # It applies its decompositions only to a module, and compiles nothing without them.
        aot.export(program().run_decompositions(aot.current_aot_decompositions())).save_mlir(folder / "stock.mlirbc")

    def compiled(source: str, *flags: str) -> None:
        options = CompilerOptions(compile_timeout=_COMPILE_SECONDS, compiler_flags=flags)
        compile_mlir(folder / source, (folder / source).with_suffix(".vmfb"), options)

    steps: dict[str, Callable[[], Any]] = {
        "kiln onnx": lambda: torchkiln.export(program(), folder / "kiln.onnx"),
        "kiln mlir": lambda: torchkiln.export(program(), folder / "kiln.mlir", external_data=True),
        "kiln vmfb": lambda: compiled("kiln.mlir"),
        "stock onnx": stock_onnx,
        "stock mlir": stock_mlir,
        "stock vmfb": lambda: compiled("stock.mlirbc", "--iree-input-type=auto"),
    }
    for step, work in steps.items():
        if step not in seconds:
            program()
            seconds[step] = cpu_seconds(work)
            record.write_text(json.dumps(seconds))
    return seconds


def speed_up(runtime: str, folder: Path, options: argparse.Namespace) -> str:
    setups = {stem: functools.partial(RUNTIMES[runtime], folder / stem, options.threads) for stem in ("kiln", "stock")}
    found = rounds.compete(setups, options.rounds)
    expected = np.load(folder / "kiln.npz")["expected"]
    error = np.abs(found["kiln"].first_result - expected).max() / np.abs(expected).max()
    if not error <= 1e-4:
        raise SystemExit(f"{folder.name}: Kiln's file is wrong in {runtime}, by {error}")
    return f"{rounds.speed_up(found['kiln'], [found['stock']]):.2f} ({found['kiln'].milliseconds:.0f} ms)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=rounds.MODELS)
    parser.add_argument("--runtimes", nargs="*", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the files and their times for the next run")
    options = parser.parse_args()
    print(f"{rounds.cpu_name()}, batch 1, {options.threads} threads. Seconds are Kiln's / the stock route's.\n")
    columns = ["Model", "To ONNX", "To MLIR", "iree-compile", *(f"Speed-up in {name}" for name in options.runtimes)]
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for name in options.models:
        with contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as parent:
            folder = Path(parent) / name
            folder.mkdir(parents=True, exist_ok=True)
            seconds = write_files(name, folder)
            times = [(seconds[f"kiln {kind}"], seconds[f"stock {kind}"]) for kind in ("onnx", "mlir", "vmfb")]
            cells = [f"{ours:.2f} / {theirs:.1f} s ({theirs / ours:.1f}x)" for ours, theirs in times]
            cells += [speed_up(runtime, folder, options) for runtime in options.runtimes]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
