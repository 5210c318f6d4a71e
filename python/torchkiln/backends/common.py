"""What several back ends share."""

import functools
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchkiln.backends.backend import Job, Prepare, Runner
from torchkiln.exporting import export
from torchkiln.training.optimizers import Optimizer


def extra(name: str) -> str:
    return f"pip install 'torchkiln[{name}]'"


def no_torchscript() -> str | None:
    return None if hasattr(torch.jit, "trace") else "it needs TorchScript, which PyTorch 2.16 removed"


def no_compiler() -> str | None:
    return None if shutil.which("g++") or shutil.which("clang++") else "it needs a C++ compiler"


def arrays(tensors: Sequence[Any]) -> list[Any]:
    return [tensor.detach().cpu().contiguous().numpy() for tensor in tensors]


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


def in_bfloat16(run: Runner) -> Runner:
    def call(*tensors: Any) -> list[Any]:
        with torch.autocast("cpu", torch.bfloat16):
            return [result.float() if result.dtype is torch.bfloat16 else result for result in run(*tensors)]

    return call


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


def _on_gpu(job: Job, prepare: Prepare, device: str) -> Runner:
    job.model.to(device)
    job.inputs = tuple(tensor.to(device) for tensor in job.inputs)
    run = prepare(job)

    def call(*tensors: Any) -> list[Any]:
        # By default cuDNN convolves float32 as TF32, which has float16's precision.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results = listed(run(*(tensor.to(device) for tensor in tensors)))
        return results if any(tensor.is_cuda for tensor in tensors) else [result.cpu() for result in results]

    return call


def on_gpu(prepare: Prepare, device: str = "cuda") -> Prepare:
    """For a back end on PyTorch's own tensors. Results come back to the CPU if the inputs came from there."""
    return functools.partial(_on_gpu, prepare=prepare, device=device)
