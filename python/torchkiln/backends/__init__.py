"""The runtimes that `compare` measures and `torch.compile` can use. Each module here lists its `BACKENDS`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence

from torchkiln._extras import need
from torchkiln.backends.backend import Backend, Job, Prepare
from torchkiln.errors import InputError

__all__ = ["Backend", "Job", "all_backends", "backend_named", "register_backend"]

_SUCCESSORS = {
    "nvfuser": "inductor",
    "ipex": "inductor, or inductor_bf16",
    "taso": "kiln, whose own graph rewrites do that job",
    "ansor": "tvm_tuned",
    "fx2trt": "tensorrt:stock",
    "torch2trt": "tensorrt:stock",
}
_registered: dict[str, Backend] = {}


@functools.cache
def _built_in() -> dict[str, Backend]:
    need("torch", "Using a back end")
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return {backend.name: backend for module in modules for backend in getattr(module, "BACKENDS", ())}


def all_backends() -> list[Backend]:
    return sorted((_built_in() | _registered).values(), key=lambda backend: backend.name)


def backend_named(name: str) -> Backend:
    known = _built_in() | _registered
    if name in known:
        return known[name]
    if name in _SUCCESSORS:
        raise InputError(f"The back end '{name}' has been retired by its makers. Its successor is {_SUCCESSORS[name]}.")
    raise InputError(f"There is no back end '{name}'. There are: {', '.join(sorted(known))}.")


def register_backend(
    name: str,
    prepare: Prepare,
    *,
    prepare_training: Prepare | None = None,
    summary: str = "",
    needs: Sequence[str] = (),
    install: str = "",
    obstacle: Callable[[], str | None] | None = None,
    rtol: float | None = None,
) -> None:
    """Adds a back end, or replaces one that was added before.

    Args:
        name: What `compare` and `options={"runtime": ...}` know it by.
        prepare: From a `Job` to a function of the job's tensors, which gives the model's results in a sequence.
        prepare_training: The same for a function that also makes one step of plain SGD on the first result.
        summary: One line for `kiln backends`.
        needs: The modules that it imports.
        install: The command that installs them.
        obstacle: Says why it cannot run here, if there is another reason.
        rtol: Its own tolerance, if it works at a lower precision.
    """
    if not isinstance(name, str) or not name or "," in name or name in ("all", "fastest") or name in _built_in():
        raise InputError(f"{name!r} cannot be a new back end's name: it is taken, empty or has a comma.")
    if not callable(prepare):
        raise InputError(f"The back end '{name}' needs a function that prepares a job, but got {prepare!r}.")
    _registered[name] = Backend(name, summary, prepare, prepare_training, tuple(needs), install, obstacle, rtol)
