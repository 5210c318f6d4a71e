"""TVM's Relax, as it is and tuned by MetaSchedule."""

import functools
import os
from pathlib import Path
from typing import Any

from torchkiln import _cache
from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays, exported_program, no_compiler

_TRIALS = 256


def _tuned(module: Any, target: Any, trials: int) -> Any:
    """The log is kept for the graph and the CPU, and a later run with the same budget only applies it."""
    from tvm import relax

    log = _cache.folder("tvm") / _cache.key_of(module.script(show_meta=False), str(target))
    finished = log / f"finished-{trials}"
    log.mkdir(parents=True, exist_ok=True)
    with target:
        module = relax.get_pipeline("zero")(module)
        if not finished.exists():
            relax.transform.MetaScheduleTuneIRMod({}, os.fspath(log), trials)(module)
            finished.touch()
        return relax.transform.MetaScheduleApplyDatabase(os.fspath(log))(module)


def _compile(job: Job, trials: int, folder: Path) -> None:
    import tvm
    from tvm.relax.frontend.torch import from_exported_program

    module = from_exported_program(exported_program(job))
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": job.threads})
    built = tvm.compile(_tuned(module, target, trials) if trials else module, target)
    built.export_library(os.fspath(folder / "model.so"))


def _prepare(job: Job, tunes: bool = False) -> Runner:
    os.environ["TVM_NUM_THREADS"] = str(job.threads)
    import tvm
    from tvm import relax

    trials = int(job.options.get("trials", _TRIALS)) if tunes else 0
    folder = job.kept_files(f"tvm-{job.threads}-{trials}", ["apache-tvm"], functools.partial(_compile, job, trials))
    machine = relax.VirtualMachine(tvm.runtime.load_module(os.fspath(folder / "model.so")), tvm.cpu())
    return lambda *tensors: [result.numpy() for result in machine["main"](*map(tvm.runtime.tensor, arrays(tensors)))]


BACKENDS = [
    Backend("tvm", "TVM's Relax, untuned", _prepare, None, ("tvm",), "pip install apache-tvm", no_compiler),
    Backend(
        "tvm_tuned",
        "TVM with MetaSchedule",
        functools.partial(_prepare, tunes=True),
        needs=("tvm", "xgboost"),
        install="pip install apache-tvm xgboost",
        obstacle=no_compiler,
        is_slow=True,
    ),
]
