"""TensorRT through its own PyTorch front end."""

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import no_gpu, on_gpu


def _prepare(job: Job) -> Runner:
    import torch_tensorrt

    inputs = [tensor.cuda() for tensor in job.inputs]
    return on_gpu(torch_tensorrt.compile(job.model.cuda(), ir="dynamo", inputs=inputs, disable_tf32=True), job)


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
