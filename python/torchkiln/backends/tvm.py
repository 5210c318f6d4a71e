"""TVM's Relax, as it is and tuned by MetaSchedule."""

import functools
import os
from typing import Any

from torchkiln import _cache
from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays, exported_program

_TRIALS = 256


def _tuned(module: Any, target: Any, job: Job) -> Any:
    """The log is kept for the graph and the CPU, and a later run with the same budget only applies it."""
    from tvm import relax

    trials = int(job.options.get("trials", _TRIALS))
    log = _cache.folder("tvm") / _cache.key_of(module.script(show_meta=False), str(target))
    finished = log / f"finished-{trials}"
    log.mkdir(parents=True, exist_ok=True)
    with target:
        module = relax.get_pipeline("zero")(module)
        if not finished.exists():
            relax.transform.MetaScheduleTuneIRMod({}, os.fspath(log), trials)(module)
            finished.touch()
        return relax.transform.MetaScheduleApplyDatabase(os.fspath(log))(module)


def _prepare(job: Job, tunes: bool = False) -> Runner:
    os.environ["TVM_NUM_THREADS"] = str(job.threads)
    import tvm
    from tvm import relax
    from tvm.relax.frontend.torch import from_exported_program

    module = from_exported_program(exported_program(job))
    target = tvm.target.Target(
        {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": job.threads}
    )
    machine = relax.VirtualMachine(tvm.compile(_tuned(module, target, job) if tunes else module, target), tvm.cpu())
    return lambda *tensors: [result.numpy() for result in machine["main"](*map(tvm.runtime.tensor, arrays(tensors)))]


BACKENDS = [
    Backend("tvm", "TVM's Relax, untuned", _prepare, None, ("tvm",), "pip install apache-tvm"),
    Backend(
        "tvm_tuned",
        "TVM with MetaSchedule",
        functools.partial(_prepare, tunes=True),
        needs=("tvm", "xgboost"),
        install="pip install apache-tvm xgboost",
        is_slow=True,
    ),
]
