"""The cost of a call from Python, and how the threads behave when idle and when the cores are shared."""

import contextlib
import functools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnxruntime
import paired
import torch
import torchkiln
import zoo
from torch import nn


@contextlib.contextmanager
def rival(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def mean_seconds(work: paired.Work, calls: int = 60) -> float:
    return statistics.mean(paired.seconds(work) for _ in range(calls))


def small_calls() -> None:
    onnxruntime.disable_telemetry_events()
    model, x = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).eval(), torch.randn(1, 64)
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, (x,), Path(folder) / "m.onnx", input_names=["x"], verbose=False, external_data=False)
        session = onnxruntime.InferenceSession(Path(folder) / "m.onnx")
    ours = functools.partial(torchkiln.compile(model, (x,)), x.numpy())
    theirs = functools.partial(session.run, None, {"x": x.numpy()})
    kiln, peer, ratio = paired.summary(paired.in_turns(ours, theirs, 9))
    print(f"A two-layer MLP: {1e6 * kiln:.1f} us, ONNX Runtime {1e6 * peer:.1f} us, speed-up {ratio:.2f}")


def shared_cores() -> None:
    x, square = zoo.images(1), torch.randn(256, 256)
    call = functools.partial(torchkiln.compile(zoo.build("mobilenet_v2"), (x,)), x)
    call()
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(1)
    print(f"Idle: {time.process_time() - before:.1%} of a core")
    alone, cores = mean_seconds(call), os.cpu_count() or 1
    for count in (cores // 2, cores):
        with rival(count):
            print(f"Beside {count} busy processes: {mean_seconds(call) / alone:.2f} times as long")
    after_pytorch = statistics.mean((square @ square, paired.seconds(call))[1] for _ in range(60))
    print(f"While PyTorch's threads spin: {after_pytorch / alone:.2f} times as long")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    small_calls()
    shared_cores()
