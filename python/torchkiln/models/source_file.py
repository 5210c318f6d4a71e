"""A model class in the user's own Python file."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import torch

from torchkiln.errors import CaptureError, FileError, InputError
from torchkiln.example import Method
from torchkiln.models.named import NamedModel
from torchkiln.models.weights import seeded


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"kiln_model_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileError(f"Cannot open '{path}': there is no such Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise CaptureError(f"Running '{path}' failed: {type(error).__name__}: {error}") from error
    return module


def open_class(name: str) -> NamedModel:
    """Builds `file.py:Class` with no arguments. It may offer `get_random_inputs()` and `get_dynamic_shapes()`."""
    path, _, class_name = name.rpartition(":")
    with seeded():
        source = _run_file(Path(path))
        if not callable(create := getattr(source, class_name, None)):
            known = [
                key
                for key, value in vars(source).items()
                if isinstance(value, type) and issubclass(value, torch.nn.Module)
            ]
            raise InputError(f"'{path}' has no class '{class_name}'. Its modules are: {', '.join(known) or 'none'}.")
        try:
            module = create().eval()
            if not hasattr(module, "get_random_inputs"):
                return NamedModel(name, module)
            shapes = module.get_dynamic_shapes() if hasattr(module, "get_dynamic_shapes") else None
            return NamedModel(name, module, Method(module.get_random_inputs(), None, shapes))
        except Exception as error:
            raise CaptureError(f"Building {class_name}() failed: {type(error).__name__}: {error}") from error
