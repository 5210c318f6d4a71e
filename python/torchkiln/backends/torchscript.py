"""TorchScript, its fusers and its static runtime."""

import functools
from typing import Any

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import listed, no_torchscript, sgd_step

# TorchScript profiles this many calls before it optimises.
_PROFILING_CALLS = 3


def _traced(job: Job) -> Any:
    # Tracing runs the model, which may change its buffers and its inputs.
    buffers = [buffer.clone() for buffer in job.model.buffers()]
    traced = torch.jit.trace(job.model, tuple(tensor.clone() for tensor in job.inputs), check_trace=False)
    for buffer, value in zip(job.model.buffers(), buffers, strict=True):
        buffer.copy_(value)
    return traced


def _plain(job: Job) -> Any:
    traced = _traced(job)
    traced.save(job.file("model.pt"))
    return traced


def _frozen(job: Job) -> Any:
    return torch.jit.freeze(_plain(job).eval())


def _fused(job: Job, fuser: str) -> Runner:
    frozen, calls = _frozen(job), iter(range(_PROFILING_CALLS))

    def call(*tensors: Any) -> Any:
        if next(calls, None) is None:
            return frozen(*tensors)
        with torch.jit.fuser(fuser):
            return frozen(*tensors)

    return call


def _static(job: Job) -> Runner:
    module = torch._C._jit_to_static_module(_frozen(job)._c)
    return lambda *tensors: listed(module(*tensors))


BACKENDS = [
    Backend(
        "torchscript", "a TorchScript trace", _plain, lambda job: sgd_step(job, _traced(job)), obstacle=no_torchscript
    ),
    Backend(
        "torchscript_frozen",
        "TorchScript with optimize_for_inference",
        lambda job: torch.jit.optimize_for_inference(_frozen(job)),
        obstacle=no_torchscript,
    ),
    Backend(
        "nnc",
        "TorchScript with the NNC fuser",
        functools.partial(_fused, fuser="fuser1"),
        obstacle=lambda: (
            no_torchscript() if torch._C._llvm_enabled() else "this PyTorch has no LLVM; inductor succeeds NNC"
        ),
    ),
    Backend(
        "onednn",
        "TorchScript with the oneDNN Graph fuser",
        functools.partial(_fused, fuser="fuser3"),
        obstacle=lambda: no_torchscript() if torch.backends.mkldnn.is_available() else "this PyTorch has no oneDNN",
    ),
    Backend("static_runtime", "TorchScript's static runtime", _static, obstacle=no_torchscript),
]
