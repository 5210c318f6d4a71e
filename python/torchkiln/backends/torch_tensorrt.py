"""TensorRT through its own PyTorch front end."""

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import on_gpu


def _prepare(job: Job) -> Runner:
    import torch_tensorrt

    # Its own tracing goes by the names of `forward`'s parameters, and this model's have none.
    program = torch.export.export(job.model, job.inputs)
    compiled: Runner = torch_tensorrt.compile(program, ir="dynamo", arg_inputs=job.inputs, disable_tf32=True)
    return compiled


BACKENDS = [
    Backend(
        "tensorrt:stock",
        "Torch-TensorRT (untested)",
        on_gpu(_prepare),
        needs=("torch_tensorrt",),
        install="pip install torch-tensorrt",
        device="cuda",
    )
]
