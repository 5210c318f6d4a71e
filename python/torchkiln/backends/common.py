"""What several back ends share."""

import functools
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchkiln.backends.backend import Job, Prepare, Runner
from torchkiln.exporting import export
from torchkiln.training.optimizers import Optimizer

HALF_RTOL = 1e-2


def extra(name: str) -> str:
    return f"pip install 'torchkiln[{name}]'"


def no_gpu() -> str | None:
    return None if torch.cuda.is_available() else "PyTorch finds no CUDA device"


def no_compiler() -> str | None:
    return None if shutil.which("g++") or shutil.which("clang++") else "it needs a C++ compiler"


def arrays(tensors: Sequence[Any]) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def listed(results: Any) -> list[Any]:
    """Some runtimes unwrap a lone result."""
    return list(results) if isinstance(results, tuple | list) else [results]


def exported_program(job: Job) -> Any:
    return torch.export.export(job.model, job.inputs)


def _through_file(job: Job, suffix: str, train: bool, writing: Mapping[str, Any], loading: Mapping[str, Any]) -> Runner:
    optimizer = Optimizer("sgd", job.learning_rate) if train else None
    written = export(job.model, job.inputs, job.file(f"model{suffix}"), train=train, optimizer=optimizer, **writing)
    job.file(f"model{suffix}.data")
    return written.load(job.threads, **loading)


def through_file(suffix: str, train: bool = False, writing: Mapping[str, Any] | None = None, **loading: Any) -> Prepare:
    """Kiln's own export, in the runtime that it is for."""
    return functools.partial(_through_file, suffix=suffix, train=train, writing=writing or {}, loading=loading)


def sgd_step(job: Job, forward: Callable[..., Any]) -> Runner:
    """`forward` stands for `job.model`, over the same parameters."""
    trained = [parameter for parameter in job.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=job.learning_rate, fused=trained[0].device.type in ("cpu", "cuda"))

    def step(*tensors: Any) -> list[Any]:
        optimizer.zero_grad()
        with torch.enable_grad():
            results = listed(forward(*tensors))
            results[0].backward()
        optimizer.step()
        return [result.detach() for result in results]

    return step


def on_gpu(run: Runner, job: Job) -> Runner:
    """The inputs are copied into tensors that stay on the device, and the results are copied back."""
    bound = [tensor.cuda() for tensor in job.inputs]

    def call(*tensors: Any) -> list[Any]:
        for place, tensor in zip(bound, tensors, strict=True):
            place.copy_(tensor)
        return [result.cpu() for result in listed(run(*bound))]

    return call
