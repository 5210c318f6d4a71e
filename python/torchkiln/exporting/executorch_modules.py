"""Exports the classes of a Python file that have the hooks that ExecuTorch's own test modules have."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from torchkiln.errors import CaptureError, Error, InputError
from torchkiln.example import Method
from torchkiln.exporting import export, targets
from torchkiln.models.source_file import _run_file
from torchkiln.models.weights import seeded

# These steer stages that only ExecuTorch's own exporter has, or ask for what Kiln always does.
_WITHOUT_EFFECT = {
    "capture_config",
    "dynamic_memory_planning_mode",
    "export_state_names",
    "extract_delegate_segments",
    "ignore_to_out_var_failure",
    "share_mutable_buffers",
    "skip_type_promotion",
}


def classes_in(path: Path, names: Sequence[str]) -> dict[str, Any]:
    with seeded():
        source = vars(_run_file(path))
    known = {
        key: value for key, value in source.items() if isinstance(value, type) and issubclass(value, torch.nn.Module)
    }
    if unknown := [name for name in names if name not in known] or ([] if names else [""]):
        listed = ", ".join(f"'{name}'" for name in unknown)
        raise InputError(f"'{path}' has no module class {listed}. Its modules are: {', '.join(known) or 'none'}.")
    return {name: known[name] for name in names}


def _request(module: Any) -> dict[str, Any]:
    """The keywords for `export` that the module's hooks ask for."""

    def hook(name: str, default: Any) -> Any:
        return getattr(module, name)() if hasattr(module, name) else default

    settings = {key: value for key, value in hook("get_export_kwargs", {}).items() if key not in _WITHOUT_EFFECT}
    if not settings.get("external_constants", True):
        del settings["external_constants"]
    names = settings.pop("methods", None) or hook("get_method_names_to_export", ["forward"])
    train = bool(settings.pop("export_joint_graph", False) or hook("export_joint", False))
    targets.check_options(".pte", settings)
    if (planning := hook("get_memory_planning_pass", None)) is not None:
        settings |= {"plan_inputs": planning.alloc_graph_input, "plan_outputs": planning.alloc_graph_output}
    inputs = hook("get_random_inputs_per_method", {})
    if not set(names) <= set(inputs):
        if not hasattr(module, "get_random_inputs"):
            raise InputError("It needs a method get_random_inputs() that returns example arguments.")
        inputs = dict.fromkeys(names, module.get_random_inputs()) | inputs
    shapes = hook("get_dynamic_shapes", None)
    methods = {name: Method(inputs[name], None, shapes if inputs[name] else None) for name in names}
    return {"methods": methods, "train": train, **settings}


def export_class(create: Any, path: Path, check: bool, options: dict[str, Any]) -> None:
    with seeded():
        try:
            module = create()
            request = _request(module)
        except Error:
            raise
        except Exception as error:
            raise CaptureError(f"Building it failed: {type(error).__name__}: {error}") from error
        export(module.train(request["train"]), None, path, check=check, **request | options)
