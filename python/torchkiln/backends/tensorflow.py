"""Kiln's ONNX in TensorFlow, through onnx2tf. That pins its own versions, so it may live in another environment."""

import io
import os
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays
from torchkiln.errors import BackendError
from torchkiln.exporting import export

_SERVER = Path(__file__).with_name("scripts") / "tensorflow_server.py"


def _python() -> str:
    return os.environ.get("KILN_TENSORFLOW_PYTHON") or sys.executable


def _obstacle() -> str | None:
    probe = "import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, ['onnx2tf', 'tensorflow'])))"
    try:
        if subprocess.run([_python(), "-I", "-c", probe], capture_output=True).returncode == 0:
            return None
    except OSError as error:
        return f"KILN_TENSORFLOW_PYTHON cannot be run: {error.strerror}"
    return (
        "onnx2tf not installed: python -m venv tf && tf/bin/pip install onnx2tf tensorflow tf-keras && "
        "export KILN_TENSORFLOW_PYTHON=$PWD/tf/bin/python"
    )


def _prepare(job: Job) -> Runner:
    written, log = export(job.model, job.inputs, job.folder / "model.onnx"), job.folder / "tensorflow.txt"
    job.file("saved/saved_model.pb")
    with log.open("wb") as errors:
        command = [_python(), "-I", os.fspath(_SERVER), str(job.threads)]
        server = subprocess.Popen(command, cwd=job.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
    assert server.stdin and server.stdout
    requests, replies = server.stdin, server.stdout

    def call(*tensors: Any) -> list[Any]:
        try:
            for array in arrays(tensors):
                np.save(content := io.BytesIO(), array)
                requests.write(content.tell().to_bytes(8, "little") + content.getvalue())
            requests.flush()
            parts = [replies.read(int.from_bytes(replies.read(8), "little")) for _ in written.methods[0].outputs]
            return [np.load(io.BytesIO(part)) for part in parts]
        except (OSError, EOFError):
            raise BackendError(f"onnx2tf or TensorFlow failed: {log.read_text(errors='replace')[-250:]}") from None

    weakref.finalize(call, server.kill)
    return call


BACKENDS = [Backend("tensorflow", "Kiln's ONNX in TensorFlow, through onnx2tf", _prepare, obstacle=_obstacle)]
