"""Turns a failure of `torch.export` into its cause, the user's line and the likely fix."""

import contextlib
import itertools
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from torchkiln._torch_internals import DisableTorchFunction
from torchkiln.capture.own_code import is_own_file
from torchkiln.errors import CaptureError

_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent.parent) + "/")
_STANDARD_LIBRARY = str(Path(traceback.__file__).parent) + "/"
_OWN_FRAME = re.compile(rf' *File "{re.escape(_LIBRARY_FOLDERS[1])}.*\n?(?:    .*\n?)*')

# The first entry with a sign that appears in the error wins. The last item says whether the fix changes the model.
_FIXES = (
    (
        ("GuardOnDataDependent", "DataDependentOutput", "data-dependent"),
        "Python code depends on a tensor's value, which is unknown while the model is traced. Choose with torch.where "
        "or torch.cond in place of `if`, use x.shape[0] in place of len(x), and keep numbers as tensors.",
        True,
    ),
    (
        ("Constraints violated", "ConstraintViolation"),
        "The model does not allow the sizes in dynamic_shapes. Apply PyTorch's suggestion above, or use Dim.AUTO.",
        False,
    ),
    (
        ("dynamic_shapes",),
        "Give dynamic_shapes one entry for each argument, with None for those that are fixed.",
        False,
    ),
    ((".numpy()", "NumPy", "numpy"), "NumPy code cannot be traced. Write that part with PyTorch's operators.", True),
    (
        ("not a known type", "Unsupported input type", "pytree"),
        "Arguments and results must be tensors, numbers, or tuples, lists and dicts of them. Compile a module "
        "around the model that passes only those, or register a dataclass with torch.export.register_dataclass.",
        False,
    ),
    (("ScriptModule",), "Pass the nn.Module itself, not a TorchScript copy of it.", False),
    (("TypeError",), "Check that the example inputs match the method's parameters.", False),
)
_RUNS_AT_ALL = "Check that the model runs on these example inputs in plain PyTorch."
_AROUND_A_LIBRARY = (
    'That line is in an installed library. torch.compile(model, backend="kiln") leaves it to PyTorch and compiles the '
    "rest. For a program that can be saved, compile the submodules that do not reach it."
)


class Line(NamedTuple):
    """A line of the model, as a message cites it."""

    text: str = ""
    is_in_library: bool = False


def _user_line(frames: traceback.StackSummary) -> Line:
    for frame in reversed(frames):
        is_standard = frame.filename.startswith(_STANDARD_LIBRARY) and "-packages" not in frame.filename
        if not (is_standard or frame.filename.startswith((*_LIBRARY_FOLDERS, "<frozen"))):
            text = f"\n  At {Path(frame.filename).name}:{frame.lineno}: {frame.line}"
            return Line(text, not is_own_file(frame.filename))
    return Line()


def present_line() -> Line:
    """The line of the model that is running."""
    return _user_line(traceback.extract_stack())


def advice(change: str, line: Line) -> str:
    """The end of a message. A change to the code is advised only if that code is the user's own."""
    return f"{line.text}\n  Fix: {_AROUND_A_LIBRARY if line.is_in_library else change}"


def forget_own_frames(program: Any) -> None:
    """The importer cites a step's innermost line outside PyTorch, which must not be one of Kiln's wrappers."""
    graphs = (module.graph for module in program.graph_module.modules() if hasattr(module, "graph"))
    for node in (node for graph in graphs for node in graph.nodes if node.stack_trace):
        node.stack_trace = _OWN_FRAME.sub("", node.stack_trace)


class Change(NamedTuple):
    line: Line
    point: tuple[CodeType, int]  # the innermost one


def find_change(probe: Callable[[], Any], run: Callable[[], Any]) -> Change | None:
    """Where `probe` first gives something else. Changes during an operator, when other threads run, are left out."""
    last, found = probe(), None
    previous: list[tuple[FrameType, int]] = []

    def follow(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal last, found, previous
        if found:
            return None
        with DisableTorchFunction():
            now = probe()
        in_operator = any(each.f_code.co_name in ("__torch_function__", "__torch_dispatch__") for each, _ in previous)
        if now != last and previous and not in_operator:
            line = _user_line(traceback.StackSummary.extract(entry for entry in reversed(previous)))
            found = Change(line, (previous[0][0].f_code, previous[0][1]))
        last = now
        stack = traceback.walk_stack(frame.f_back if event == "return" else frame)
        previous = list(itertools.takewhile(lambda entry: entry[0] is not outermost, stack))
        return follow

    outermost, tracer = sys._getframe(), sys.gettrace()
    sys.settrace(follow)
    try:
        with contextlib.suppress(Exception):  # whatever the model raises: the caller has its own error to give
            run()
    finally:
        sys.settrace(tracer)
    return found


def explain(method: str, error: Exception) -> CaptureError:
    text = f"{type(error).__name__}: {error}"
    line = _user_line(traceback.extract_tb(error.__traceback__))
    otherwise = f"{_RUNS_AT_ALL} {_AROUND_A_LIBRARY if line.is_in_library else 'Then rewrite the line that fails.'}"
    fixes = ((fix, edits) for signs, fix, edits in _FIXES if any(sign in text for sign in signs))
    fix, edits = next(fixes, (otherwise, False))
    first_paragraph = text.strip().split("\n\n")[0].splitlines()[:8]
    cause = "\n    ".join(each[:400] for each in first_paragraph)
    ending = advice(fix, line if edits else Line(line.text))
    return CaptureError(f"torch.export could not capture {method}().\n  Cause: {cause}{ending}")
