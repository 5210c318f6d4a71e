"""IREE."""

import os
from pathlib import Path

from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays, extra, listed, through_file, through_host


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


_NEEDS = ("iree.compiler", "iree.runtime")
_CUDA = {"device": "cuda"}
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
        through_host(through_file(".vmfb", False, _CUDA)),
        through_host(through_file(".vmfb", True, _CUDA)),
        _NEEDS,
        extra("iree"),
        device="cuda",
    ),
]
