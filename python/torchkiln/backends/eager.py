"""PyTorch with no compiler."""

from typing import Any

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import in_bfloat16, on_gpu, sgd_step
from torchkiln.precision import BFLOAT16_RTOL


def _channels_last(job: Job) -> Runner:
    def turned(tensor: Any) -> Any:
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor

    model = job.model.to(memory_format=torch.channels_last)
    return lambda *tensors: model(*map(turned, tensors))


BACKENDS = [
    Backend("eager", "PyTorch as it is", lambda job: job.model, lambda job: sgd_step(job, job.model)),
    Backend(
        "eager_channels_last",
        "PyTorch with images and weights channels-last",
        _channels_last,
        lambda job: sgd_step(job, _channels_last(job)),
    ),
    Backend(
        "eager_bf16",
        "PyTorch channels-last under bfloat16 autocast",
        lambda job: in_bfloat16(_channels_last(job)),
        lambda job: sgd_step(job, in_bfloat16(_channels_last(job))),
        rtol=BFLOAT16_RTOL,
    ),
    Backend(
        "eager_cuda",
        "PyTorch on a GPU (untested)",
        on_gpu(lambda job: job.model),
        on_gpu(lambda job: sgd_step(job, job.model)),
        device="cuda",
    ),
]
