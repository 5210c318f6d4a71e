"""Kiln against ONNX Runtime and OpenVINO in fp32, each loading its own file in a process without PyTorch."""

import argparse
import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import rounds
import torchkiln

Work = Callable[[], Any]


def kiln(stem: Path, threads: int, suffix: str = ".kiln", low_memory: bool = False) -> Work:
    program = torchkiln.compile(stem.with_suffix(suffix), threads=threads, low_memory=low_memory)
    return functools.partial(program, np.load(stem.with_suffix(".npz"))["x"])


def onnxruntime(stem: Path, threads: int) -> Work:
    import onnxruntime as runtime

    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(stem.with_suffix(".onnx"), options)
    feed = {session.get_inputs()[0].name: np.load(stem.with_suffix(".npz"))["x"]}
    return lambda: session.run(None, feed)[0]


def openvino(stem: Path, threads: int) -> Work:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # without it, OpenVINO reports nothing
    import openvino as runtime

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = runtime.Core().compile_model(stem.with_suffix(".onnx"), "CPU", settings).create_infer_request()
    x = np.load(stem.with_suffix(".npz"))["x"]
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


def write_files(name: str, batch: int, stem: Path) -> None:
    """Kiln's file is always made afresh; the others are kept if they are there."""
    if not stem.with_suffix(".npz").exists():
        import torch
        import zoo

        model, x = zoo.build(name), zoo.images(batch)
        exported = torch.export.export(model, (x,))
        torch.export.save(exported, stem.with_suffix(".pt2"))
        torch.onnx.export(exported, (x,), stem.with_suffix(".onnx"), dynamo=True, verbose=False)
        np.savez(stem.with_suffix(".npz"), x=x.numpy(), expected=model(x).detach().numpy())
    torchkiln.compile(stem.with_suffix(".pt2")).save(stem.with_suffix(".kiln"))


def measure(name: str, stem: Path, options: argparse.Namespace) -> float:
    write_files(name, options.batch, stem)
    contenders: dict[str, Callable[..., Work]] = {
        "kiln": kiln,
        "onnxruntime": onnxruntime,
        "openvino": openvino,
        "low": functools.partial(kiln, low_memory=True),
    }
    found = rounds.compete(
        {key: functools.partial(setup, stem, options.threads) for key, setup in contenders.items()}, options.rounds
    )
    from_pt2 = rounds.compete({"pt2": functools.partial(kiln, stem, options.threads, ".pt2")}, 0)["pt2"]
    expected = np.load(stem.with_suffix(".npz"))["expected"]
    errors = {key: np.abs(m.first_result - expected).max() / np.abs(expected).max() for key, m in found.items()}
    if not max(errors["kiln"], errors["low"]) <= 1e-4:
        raise SystemExit(f"{name}: Kiln is wrong; the errors are {errors}")
    ratio = rounds.speed_up(found["kiln"], [found["onnxruntime"], found["openvino"]])
    cells = [f"{m.milliseconds:.2f} ms, {m.peak_bytes / 1e6:.0f} MB" for m in found.values()]
    print(
        f"| {name} | {ratio:.2f} | {' | '.join(cells)} | {from_pt2.seconds_to_first_result:.2f} s | "
        f"{errors['kiln']:.0e} |",
        flush=True,
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=rounds.MODELS)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the exported files here for the next run")
    options = parser.parse_args()
    print(f"{rounds.cpu_name()}, batch {options.batch}, {options.threads} threads\n")
    print("| Model | Speed-up | Kiln | ONNX Runtime | OpenVINO | Kiln, `low_memory` | .pt2 to result | Error |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for name in options.models:
        with contextlib.nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            ratios.append(measure(name, Path(folder) / f"{name.replace('.', '_')}_{options.batch}", options))
    print(f"| Geometric mean | {rounds.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
