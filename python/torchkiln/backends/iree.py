"""IREE."""

import functools
import os
from pathlib import Path

import torch

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays, extra, listed, through_file


def _stock(job: Job) -> Runner:
    import iree.runtime as runtime

    from torchkiln.exporting.iree_runner import driver_for

    def write(folder: Path) -> None:
        from iree.compiler import compile_file
        from iree.turbine import aot

        source, path = os.fspath(job.folder / "model.mlirbc"), os.fspath(folder / "model.vmfb")
        aot.export(job.model, args=job.inputs).save_mlir(source)
        flags = ["--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3", "--iree-opt-data-tiling"]
        compile_file(source, output_file=path, target_backends=["llvm-cpu"], extra_args=flags)

    path = os.fspath(job.kept_files("iree", ["iree-base-compiler", "iree-turbine"], write) / "model.vmfb")
    module = runtime.load_vm_flatbuffer_file(path, driver=driver_for("cpu", job.threads))
    return lambda *tensors: [result.to_host() for result in listed(module.main(*arrays(tensors)))]


def _cuda_arch() -> str:
    """The driver compiles one GPU's code for any later one, but not for an earlier one."""
    return "sm_{}{}".format(*min(torch.cuda.get_device_capability(0), (8, 0)))


def _on_gpu(job: Job, train: bool = False) -> Runner:
    """IREE has its own memory on the GPU, so tensors pass through the host."""
    run = through_file(".vmfb", train, {"device": "cuda", "cuda_arch": _cuda_arch()})(job)
    return lambda *tensors: run(*(tensor.cpu() for tensor in tensors))


def _no_cuda_driver() -> str | None:
    import iree.runtime as runtime

    return None if "cuda" in runtime.query_available_drivers() else "this IREE runtime has no CUDA driver"


_NEEDS = ("iree.compiler", "iree.runtime")
BACKENDS = [
    Backend(
        "iree", "Kiln's StableHLO in IREE", through_file(".vmfb"), through_file(".vmfb", True), _NEEDS, extra("iree")
    ),
    Backend(
        "iree:stock",
        "IREE through iree-turbine",
        _stock,
        needs=(*_NEEDS, "iree.turbine"),
        install=f"{extra('iree')} iree-turbine",
    ),
    Backend(
        "iree_cuda",
        "Kiln's StableHLO in IREE on a GPU (untested)",
        _on_gpu,
        functools.partial(_on_gpu, train=True),
        _NEEDS,
        extra("iree"),
        _no_cuda_driver,
        device="cuda",
    ),
]
