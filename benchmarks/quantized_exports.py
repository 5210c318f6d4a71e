"""Kiln's static int8 files against the stock routes', on pretrained models: error, size, export time and speed.

The stock route to .onnx is `torch.onnx.export` and ONNX Runtime's quantiser, and to .pte it is PT2E with the XNNPACK
quantiser. Each starts from the same ExportedProgram and calibration batches, and is timed up to a closed file. The
inputs are those of precision.py, so the scored ones played no part in calibration.
"""

import argparse
import functools
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paired
import precision
import torch
import torchkiln
from precision import Array, Run
from torchkiln import models
from torchkiln._cache import cpu_name
from torchkiln.exporting import onnx_runner

# From an ExportedProgram, the calibration batches and a path.
Route = Callable[[Any, list[Array], Path], Any]


def kiln(program: Any, batches: list[Array], path: Path) -> None:
    torchkiln.export(program, path, precision="int8", calibration=batches)


def onnx_runtime(program: Any, batches: list[Array], path: Path, **options: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder) / "plain.onnx"
        torch.onnx.export(program, (), plain, input_names=["x"], verbose=False)
        # Its manual asks for this where there is no VNNI, since the full range saturates.
        reduce_range = not torch.cpu.get_capabilities().get("avx512_vnni")
        precision.quantize_onnx(plain, path, batches, reduce_range=reduce_range, **options)


def pt2e(program: Any, batches: list[Array], path: Path) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    model = prepare_pt2e(program.module(), xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    with torch.no_grad():
        for batch in batches:
            model(torch.from_numpy(batch))
    converted = torch.export.export(convert_pt2e(model), (torch.from_numpy(batches[0]),))
    with path.open("wb") as file:
        to_edge_transform_and_lower(converted, partitioner=[XnnpackPartitioner()]).to_executorch().write_to_file(file)


# PT2E changes the module that it is given, so it goes last.
ROUTES: dict[str, Route] = {
    "kiln.onnx": kiln,
    "stock.onnx": onnx_runtime,
    "stock_products.onnx": functools.partial(onnx_runtime, op_types_to_quantize=["Conv", "Gemm", "MatMul"]),
    "kiln.pte": kiln,
    "stock.pte": pt2e,
}


def load(path: Path, threads: int) -> Run:
    if path.suffix == ".onnx":
        session = onnx_runner.onnxruntime_session(path, threads)
        return lambda x: session([x])[0]
    from executorch.extension.pybindings import portable_lib
    from executorch.kernels import quantized  # noqa: F401 (it registers the embedding kernels)

    if portable_lib._threadpool_get_thread_count() != threads:
        portable_lib._unsafe_reset_threadpool(threads)
    module = portable_lib._load_for_executorch(str(path))
    return lambda x: np.array(module.forward((torch.from_numpy(x),))[0])


def export(name: str, folder: Path, options: argparse.Namespace) -> None:
    named = models.open_model(f"hf:{name}")
    calibration, scored = precision.inputs_for(named, options.calibration, options.samples)
    model = precision.Scores(named.module).eval()
    with torch.no_grad():
        expected = np.concatenate([model(torch.from_numpy(batch)).numpy() for batch in scored])
    np.save(folder / "example.npy", scored[0])
    program = torch.export.export(model, (torch.from_numpy(calibration[0]),))
    for file in options.files:
        path = folder / file
        seconds = paired.seconds(functools.partial(ROUTES[file], program, calibration, path))
        got = np.concatenate(list(map(load(path, options.threads), scored)))
        error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
        agreement = np.mean(got.argmax(1) == expected.argmax(1))
        size = path.stat().st_size / 1e6
        print(f"| {name} | {file} | {error:.2%} | {agreement:.0%} | {size:.1f} | {seconds:.1f} |", flush=True)


def speed(name: str, folder: Path, options: argparse.Namespace) -> None:
    x = np.load(folder / "example.npy")
    for file in (file for file in options.files if file.startswith("stock")):
        paths = (folder / file).with_stem("kiln"), folder / file
        ours, theirs = (functools.partial(load(path, options.threads), x) for path in paths)
        our_seconds, their_seconds, ratio = paired.summary(paired.in_turns(ours, theirs, options.rounds))
        print(f"| {name} | {file} | {1e3 * our_seconds:.1f} | {1e3 * their_seconds:.1f} | {ratio:.2f} |", flush=True)


_STAGES = {
    export: "| Model | File | Error (RMS) | Same top class | MB | Export, s |\n|---|---|--:|--:|--:|--:|",
    speed: "| Model | Against | Kiln's, ms | Stock, ms | Speed-up |\n|---|---|--:|--:|--:|",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=precision.MODELS)
    parser.add_argument("--files", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--only", choices=[stage.__name__ for stage in _STAGES], help="with --keep, one stage")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the files here for the next stage")
    parser.add_argument("--calibration", type=int, default=16)
    parser.add_argument("--samples", type=int, default=50)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(f"{cpu_name()}, batch 1, {options.threads} threads")
    with tempfile.TemporaryDirectory() as temporary:
        for stage in (stage for stage in _STAGES if options.only in (None, stage.__name__)):
            print(f"\n{_STAGES[stage]}")
            for name in options.models:
                folder = (options.keep or Path(temporary)) / name.partition("/")[2]
                folder.mkdir(parents=True, exist_ok=True)
                stage(name, folder, options)


if __name__ == "__main__":
    main()
