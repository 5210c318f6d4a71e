"""TensorRT through its own PyTorch front end."""

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import no_gpu, on_gpu


def _prepare(job: Job) -> Runner:
    import torch_tensorrt

    inputs = tuple(tensor.cuda() for tensor in job.inputs)
    # Its own tracing goes by the names of `forward`'s parameters, and this model's have none.
    program = torch.export.export(job.model.cuda(), inputs)
    return on_gpu(torch_tensorrt.compile(program, ir="dynamo", arg_inputs=inputs, disable_tf32=True), job)


BACKENDS = [
    Backend(
        "tensorrt:stock",
        "Torch-TensorRT (untested)",
        _prepare,
        needs=("torch_tensorrt",),
        install="pip install torch-tensorrt",
        obstacle=no_gpu,
    )
]
