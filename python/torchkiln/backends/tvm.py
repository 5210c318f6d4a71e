"""TVM's Relax, as it is and tuned by MetaSchedule."""

import functools
import importlib
import importlib.util
import os
import platform
import sys
from pathlib import Path
from typing import Any

from torchkiln import _cache
from torchkiln.backends.backend import Backend, Job, Runner
from torchkiln.backends.common import arrays, exported_program, no_compiler

_TRIALS = 256
_MAX_BATCH = 64
# Until then its cost model guesses, and a search guided by it is only a slow way to draw at random.
_TRIALS_TO_LEARN = 100


def _load_own_intrinsics() -> None:
    """MetaSchedule would load every target's, which takes most of a minute in each of its processes."""
    name = "tvm.s_tir.tensor_intrin"
    if name not in sys.modules and (spec := importlib.util.find_spec(name)):
        sys.modules[name] = importlib.util.module_from_spec(spec)  # the package, without running its imports
        importlib.import_module(f"{name}.{'x86' if platform.machine() == 'x86_64' else 'arm_cpu'}")


def _builder() -> Any:
    """Builds the candidates in this process, which has the intrinsics already."""
    from tvm.ir.utils import derived_object
    from tvm.s_tir.meta_schedule.builder import BuilderResult, PyBuilder, local_builder

    def build_one(candidate: Any) -> Any:
        try:
            built = local_builder.default_build(candidate.mod, candidate.target, None)
            return BuilderResult(local_builder.default_export(built), None)
        except Exception as error:  # a search meets invalid schedules
            return BuilderResult(None, str(error))

    @derived_object
    class Builder(PyBuilder):
        def build(self, candidates: list[Any]) -> list[Any]:
            return [build_one(candidate) for candidate in candidates]

    return Builder()


def _tuned(module: Any, target: Any, trials: int) -> Any:
    """The log is kept for the graph and the CPU, and a later run with the same budget only applies it."""
    import tvm
    from tvm import relax
    from tvm.s_tir.meta_schedule.relax_integration import tune_relax

    _load_own_intrinsics()
    log = _cache.folder("tvm") / _cache.key_of(module.script(show_meta=False), str(target), tvm.__version__)
    finished = log / f"finished-{trials}"
    log.mkdir(parents=True, exist_ok=True)
    with target:
        module = relax.get_pipeline("zero")(relax.transform.DecomposeOpsForInference()(module))
        if not finished.exists():
            # Small batches, or the first few kernels would use up the budget.
            batch = min(max(trials // len(module.functions), 1), _MAX_BATCH)
            strategy = "evolutionary" if trials > _TRIALS_TO_LEARN else "replay-trace"
            search = {"num_trials_per_iter": batch, "strategy": strategy, "builder": _builder()}
            tune_relax(module, {}, target, os.fspath(log), trials, **search)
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
        needs=("tvm", "xgboost", "psutil"),
        # TVM 0.27's tuner crashes with apache-tvm-ffi 0.1.16.
        install="pip install apache-tvm 'apache-tvm-ffi<0.1.15' xgboost psutil",
        obstacle=no_compiler,
        is_slow=True,
    ),
]
