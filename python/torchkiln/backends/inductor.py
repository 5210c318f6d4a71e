"""PyTorch's own back ends for `torch.compile`, and AOTInductor."""

import os
from pathlib import Path
from typing import Any

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import exported_program, in_bfloat16, no_compiler, on_gpu, sgd_step
from torchkiln.precision import BFLOAT16_RTOL


def _compiled(job: Job, backend: str = "inductor") -> Any:
    return torch.compile(job.model, backend=backend, dynamic=False)


def _frozen(job: Job) -> Runner:
    """Inductor's best settings for inference apply at the first call."""
    from torch._inductor import config

    compiled, is_first = _compiled(job), [True]

    def call(*tensors: Any) -> Any:
        if not is_first:
            return compiled(*tensors)
        with config.patch(freezing=True, cpp_wrapper=True):
            results = compiled(*tensors)
        is_first.clear()
        return results

    return call


def _ahead_of_time(job: Job) -> Runner:
    from torch import _inductor

    def write(folder: Path) -> None:
        path = os.fspath(folder / "model.pt2")
        _inductor.aoti_compile_and_package(
            exported_program(job), package_path=path, inductor_configs={"freezing": True}
        )

    # The number of threads is compiled in.
    folder = job.kept_files(f"aot_inductor-{job.threads}", [], write)
    loaded: Runner = _inductor.aoti_load_package(os.fspath(folder / "model.pt2"))
    return loaded


def _with_cuda_graphs(job: Job, backend: str = "inductor") -> Runner:
    mode = "reduce-overhead" if backend == "inductor" else None
    compiled = torch.compile(job.model, backend=backend, mode=mode, dynamic=False)
    # The next replay overwrites a CUDA graph's results.
    return lambda *tensors: [result.clone() for result in compiled(*tensors)]


BACKENDS = [
    Backend(
        "aot_eager",
        "torch.compile's graphs on eager kernels",
        lambda job: _compiled(job, "aot_eager"),
        lambda job: sgd_step(job, _compiled(job, "aot_eager")),
    ),
    Backend(
        "inductor",
        "Inductor, with frozen weights for inference",
        _frozen,
        lambda job: sgd_step(job, _compiled(job)),
        obstacle=no_compiler,
    ),
    Backend(
        "inductor_bf16",
        "Inductor under bfloat16 autocast",
        lambda job: in_bfloat16(_frozen(job)),
        lambda job: sgd_step(job, in_bfloat16(_compiled(job))),
        obstacle=no_compiler,
        rtol=BFLOAT16_RTOL,
    ),
    Backend("aot_inductor", "Inductor, compiled ahead of time to a package", _ahead_of_time, obstacle=no_compiler),
    Backend(
        "cudagraphs",
        "CUDA graphs over eager kernels (untested)",
        on_gpu(lambda job: _with_cuda_graphs(job, "cudagraphs")),
        device="cuda",
    ),
    Backend(
        "inductor_cuda",
        "Inductor on a GPU, with CUDA graphs for inference (untested)",
        on_gpu(_with_cuda_graphs),
        on_gpu(lambda job: sgd_step(job, _compiled(job))),
        needs=("triton",),
        install="pip install triton",
        obstacle=no_compiler,
        device="cuda",
    ),
]
