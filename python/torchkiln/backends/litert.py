"""LiteRT."""

import os
import subprocess
from pathlib import Path
from typing import Any

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays, exported_program, extra, through_file
from torchkiln.backends.other_python import OtherPython

_CONVERTER = OtherPython("KILN_LITERT_PYTHON", ("litert-torch",), "litert-torch")


def _stock(job: Job) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    def write(folder: Path) -> None:
        torch.export.save(exported_program(job), source := job.folder / "model.pt2")
        command = _CONVERTER.command("litert_converter.py", source, folder / "model.tflite")
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise _CONVERTER.failure(done.stderr)

    path = os.fspath(job.kept_files(f"litert-{_CONVERTER.versions()[0]}", [], write) / "model.tflite")
    signature = Interpreter(path, num_threads=job.threads).get_signature_runner()

    def call(*tensors: Any) -> list[Any]:
        results = signature(**{f"args_{index}": array for index, array in enumerate(arrays(tensors))})
        return [results[f"output_{index}"] for index in range(len(results))]

    return call


BACKENDS = [
    Backend("litert", "Kiln's .tflite in LiteRT", through_file(".tflite"), None, ("ai_edge_litert",), extra("litert")),
    Backend(
        "litert:stock",
        "LiteRT with its own converter",
        _stock,
        needs=("ai_edge_litert",),
        install=extra("litert"),
        obstacle=_CONVERTER.obstacle,
    ),
]
