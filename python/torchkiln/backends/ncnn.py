"""ncnn, through its converter pnnx."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays, no_torchscript
from torchkiln.errors import BackendError


def _convert(job: Job, folder: Path) -> None:
    import pnnx

    if any(tensor.dtype is not torch.float32 for tensor in job.inputs):
        raise BackendError("ncnn is given only float32 inputs.")
    traced = torch.jit.trace(job.model, job.inputs, check_trace=False)
    traced.save(job.folder / "model.pt")
    shapes = ",".join(str(list(tensor.shape)).replace(" ", "") for tensor in job.inputs)
    command = [pnnx.EXEC_PATH, "model.pt", f"inputshape={shapes}", "fp16=0"]
    done = subprocess.run(command, cwd=job.folder, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise BackendError(f"pnnx failed: {done.stderr.strip()[-300:]}")
    for name in ("model.ncnn.param", "model.ncnn.bin"):
        shutil.move(job.folder / name, folder)
    # ncnn forgets the results' shapes.
    (folder / "shapes.json").write_text(json.dumps([result.shape for result in traced(*job.inputs)]))


def _prepare(job: Job) -> Runner:
    import ncnn

    folder = job.kept_files("ncnn", ["pnnx"], functools.partial(_convert, job))
    shapes = json.loads((folder / "shapes.json").read_text())
    net = ncnn.Net()
    net.opt.num_threads = job.threads
    for switch in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{switch}", False)
    if net.load_param(os.fspath(folder / "model.ncnn.param")) or net.load_model(os.fspath(folder / "model.ncnn.bin")):
        raise BackendError("ncnn cannot load what pnnx wrote.")

    def run_one(samples: Any) -> list[Any]:
        with net.create_extractor() as extractor:
            for index, sample in enumerate(samples):
                extractor.input(f"in{index}", ncnn.Mat(sample).clone())
            results = [extractor.extract(f"out{index}") for index in range(len(shapes))]
            if any(status for status, _ in results):
                raise BackendError("ncnn could not run the model.")
            return [np.array(result) for _, result in results]

    def call(*tensors: Any) -> list[Any]:
        # ncnn has no batch axis.
        by_sample = [run_one(samples) for samples in zip(*arrays(tensors), strict=True)]
        return [np.stack(parts).reshape(shape) for *parts, shape in zip(*by_sample, shapes, strict=True)]

    return call


BACKENDS = [
    Backend("ncnn", "ncnn through pnnx", _prepare, None, ("ncnn", "pnnx"), "pip install ncnn pnnx", no_torchscript)
]
