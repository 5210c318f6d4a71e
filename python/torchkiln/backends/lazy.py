"""PyTorch's lazy tensors, on their TorchScript back end."""

import copy
import functools
from typing import Any

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import sgd_step


@functools.cache
def _start() -> Any:
    from torch import _lazy
    from torch._lazy import ts_backend

    ts_backend.init()  # a second call would fail
    return _lazy


def _prepare(job: Job, train: bool = False) -> Runner:
    lazy = _start()
    job.model = copy.deepcopy(job.model).to("lazy")
    run = sgd_step(job, job.model) if train else job.model

    def call(*tensors: Any) -> list[Any]:
        results = run(*(tensor.to("lazy") for tensor in tensors))
        lazy.mark_step()
        return [result.cpu() for result in results]

    return call


BACKENDS = [Backend("lazy", "PyTorch's lazy tensors", _prepare, functools.partial(_prepare, train=True))]
