"""Turns a failure of `torch.export` into its cause, the user's line and the likely fix."""

import traceback
from pathlib import Path

import torch

from torchkiln.errors import CaptureError

_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent.parent) + "/")

# The first entry with a sign that appears in the error wins.
_FIXES = (
    (
        ("GuardOnDataDependent", "DataDependentOutput", "data-dependent"),
        "Python code depends on a tensor's value, which is unknown while the model is traced. "
        "Choose with torch.where in place of `if`, and keep numbers as tensors in place of .item().",
    ),
    (
        ("Constraints violated", "ConstraintViolation"),
        "The model does not allow the sizes in dynamic_shapes. Apply PyTorch's suggestion above, or use Dim.AUTO.",
    ),
    (("dynamic_shapes",), "Give dynamic_shapes one entry for each argument, with None for those that are fixed."),
    ((".numpy()", "NumPy", "numpy"), "NumPy code cannot be traced. Write that part with PyTorch's operators."),
    (
        ("not a known type", "Unsupported input type", "pytree"),
        "Arguments and results must be tensors, numbers, or tuples, lists and dicts of them. "
        "Register a dataclass with torch.export.register_dataclass.",
    ),
    (("ScriptModule",), "Pass the nn.Module itself, not a TorchScript copy of it."),
    (("TypeError",), "Check that the example inputs match the method's parameters."),
)
_GENERAL_FIX = "Check that the model runs on these example inputs in plain PyTorch, then rewrite the line that fails."


def _user_line(error: BaseException) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith((*_LIBRARY_FOLDERS, "<frozen")) and Path(frame.filename).name not in (
            "contextlib.py",
            "inspect.py",
        ):
            return f"\n  At {Path(frame.filename).name}:{frame.lineno}: {frame.line}"
    return ""


def explain(method: str, error: Exception) -> CaptureError:
    text = f"{type(error).__name__}: {error}"
    fix = next((fix for signs, fix in _FIXES if any(sign in text for sign in signs)), _GENERAL_FIX)
    first_paragraph = text.strip().split("\n\n")[0].splitlines()[:8]
    cause = "\n    ".join(line[:400] for line in first_paragraph)
    return CaptureError(
        f"torch.export could not capture {method}().\n  Cause: {cause}{_user_line(error)}\n  Fix: {fix}"
    )
