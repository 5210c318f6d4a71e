"""Kiln's ONNX in TensorFlow, through onnx2tf."""

import io
import subprocess
import weakref
from typing import Any

import numpy as np

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays
from torchkiln.backends.other_python import OtherPython
from torchkiln.exporting import export

_SERVER = OtherPython("KILN_TENSORFLOW_PYTHON", ("onnx2tf", "tensorflow", "tf-keras"), "'onnx2tf[tensorflow]>=2.6'")


def _obstacle() -> str | None:
    if reason := _SERVER.obstacle():
        return reason
    # Older ones download sample images, and take other arguments.
    is_old = [int(part) for part in _SERVER.versions()[0].split(".")[:2]] < [2, 6]
    return f"this onnx2tf is too old (a new one needs Python 3.12): {_SERVER.install}" if is_old else None


def _prepare(job: Job) -> Runner:
    written, log = export(job.model, job.inputs, job.folder / "model.onnx"), job.folder / "tensorflow.txt"
    with log.open("wb") as errors:
        command = _SERVER.command("tensorflow_server.py", job.threads)
        server = subprocess.Popen(command, cwd=job.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
    job.processes.append(server.pid)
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
            raise _SERVER.failure(log.read_text(errors="replace")) from None

    weakref.finalize(call, server.kill)
    return call


BACKENDS = [Backend("tensorflow", "Kiln's ONNX in TensorFlow, through onnx2tf", _prepare, obstacle=_obstacle)]
