"""TensorRT through its own PyTorch front end."""

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import on_gpu


def _prepare(job: Job) -> Runner:
    import torch_tensorrt

    # Its own tracing goes by the names of `forward`'s parameters, and this model's have none.
    program = torch.export.export(job.model, job.inputs)
    # By default it leaves a run of under five operators to PyTorch, and so perhaps the whole model.
    compiled: Runner = torch_tensorrt.dynamo.compile(
        program, arg_inputs=job.inputs, disable_tf32=True, min_block_size=1
    )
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
