"""The cost of a call from Python, and of sharing the cores."""

import functools
import subprocess
import sys
from typing import Any

import torch
from torch import nn

from benchmarks import cases, runtimes
from benchmarks.cache import Prepared
from benchmarks.race import Contender, Settings, Trial
from benchmarks.report import Races, Report
from benchmarks.section import Section

_TINY, _SHARED = "a two-layer MLP", "mobilenet_v2 on busy cores"


def _mlp(name: str) -> tuple[Any, ...]:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), torch.randn(1, 64)


def _beside_rivals(contender: Contender, count: int) -> Trial:
    """They are stopped and ended with the contender's own process."""
    trial = contender()
    for _ in range(count):
        subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
    return trial


def contenders(case: str, settings: Settings) -> dict[str, Contender]:
    build, name = (_mlp, case) if case == _TINY else (cases.classifier, "mobilenet_v2")
    source, threads = cases.reference(build, name, False), settings.threads
    routes: dict[str, tuple[runtimes.Open, Prepared]] = {
        "Kiln": (runtimes.kiln, cases.compiled(source)),
        "ONNX Runtime": (runtimes.onnxruntime, cases.converted(source, "onnxruntime:stock", threads)),
        "OpenVINO": (runtimes.openvino, cases.converted(source, "openvino:stock", threads)),
    }
    rivals = 0 if case == _TINY else (threads + 1) // 2
    return {
        label: functools.partial(_beside_rivals, cases.on_file(*route, source, threads), rivals)
        for label, route in routes.items()
    }


def report(page: Report, races: Races) -> None:
    page.text("""A model so small that its time is the cost of a call from Python, and a model that runs beside one busy
        process for every two threads. The peers are ONNX Runtime and OpenVINO.""")
    page.speed_table("Case", races, has_mean=False)


SECTION = Section("Calls", [_TINY, _SHARED], contenders, report, 9, ["onnxruntime", "openvino"])
