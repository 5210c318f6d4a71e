"""What a model keeps outside its parameters and buffers, which tracing would change for real or lose.

`torch.export` runs an in-place step on such a tensor as well as recording it, and forgets an assignment.
"""

import contextlib
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torchkiln._stages import log
from torchkiln.capture.wrappers import WRAPPED
from torchkiln.errors import CaptureError

_MODULES_OWN = frozenset(vars(torch.nn.Module())) - {"_modules"}
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.Tensor)
# Past this, an object is data that the model refers to rather than state.
_MOST_ITEMS = 10_000
_MOST_DEPTH = 4


@dataclass
class _Holder:
    path: str
    contents: Any  # a list, or a dict such as an object's own
    before: dict[Any, Any]

    def items(self) -> dict[Any, Any]:
        return dict(self.contents) if isinstance(self.contents, dict) else dict(enumerate(self.contents))

    def name_of(self, key: Any) -> str:
        return f"{self.path}{key}".replace(f"{WRAPPED}.", "")


@dataclass
class _Assignment:
    name: str
    old: Any
    new: Any


def _holders(model: Any) -> list[_Holder]:
    holders, seen, waiting = [], set(), [("", model, 0)]
    while waiting:
        path, value, depth = waiting.pop()
        contents = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", None)
        is_module = isinstance(value, torch.nn.Module)
        if not isinstance(contents, dict | list | tuple) or isinstance(value, _OPAQUE) or id(value) in seen:
            continue
        if len(contents) > _MOST_ITEMS or (depth > _MOST_DEPTH and not is_module):
            continue
        seen.add(id(value))
        holder = _Holder(path, contents, {})
        holder.before = holder.items()
        holders.append(holder)
        for key, item in holder.before.items():
            if not (is_module and key in _MODULES_OWN):
                waiting.append((path if key == "_modules" else f"{path}{key}.", item, 1 if is_module else depth + 1))
    return holders


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.is_inference()


class _Snapshot:
    def __init__(self, model: Any) -> None:
        self._holders = _holders(model)
        self.tensors = [
            value for holder in self._holders for value in holder.before.values() if _is_plain_tensor(value)
        ]
        self._copies = [(tensor, tensor._version, tensor.detach().clone()) for tensor in self.tensors]

    def assignments(self) -> list[_Assignment]:
        return [
            _Assignment(holder.name_of(key), holder.before.get(key), value)
            for holder in self._holders
            for key, value in holder.items().items()
            if value is not holder.before.get(key) and key not in _MODULES_OWN
        ]

    def restore(self) -> None:
        for tensor, version, copy in self._copies:
            if tensor._version != version:
                tensor.detach().copy_(copy)
        for holder in self._holders:
            now = holder.items()
            if now.keys() == holder.before.keys() and all(now[key] is old for key, old in holder.before.items()):
                continue
            if isinstance(holder.contents, list):
                holder.contents[:] = holder.before.values()
                continue
            for key in now.keys() - holder.before.keys():
                del holder.contents[key]
            for key, old in holder.before.items():
                holder.contents[key] = old


def _write_back(assignments: list[_Assignment], snapshot: _Snapshot, results: Any) -> Any:
    """Turns the assignments into changes in place, which the graph does record."""
    for change in assignments:
        is_alone = sum(tensor is change.old for tensor in snapshot.tensors) == 1
        is_fixed = all(isinstance(size, int) for size in change.new.shape)
        if not (is_alone and is_fixed and (change.new.shape, change.new.dtype) == (change.old.shape, change.old.dtype)):
            raise CaptureError(
                f"The model reads '{change.name}' and then gives it a new tensor, but state must keep its shape and "
                "dtype, and have one name. Make it a buffer of the largest size, and write into that."
            )
    results = pytree.tree_map_only(torch.Tensor, torch.clone, results)
    for change, value in [(change, change.new.detach().clone()) for change in assignments]:
        change.old.detach().copy_(value)
    return results


def _is_lost(change: _Assignment) -> bool:
    is_count = type(change.old) in (int, float) and type(change.new) is type(change.old) and change.old != change.new
    # A recurrent layer lists its parameters again, and tracing swaps them there too.
    return is_count or (isinstance(change.new, torch.Tensor) and not isinstance(change.old, torch.nn.Parameter))


@contextlib.contextmanager
def _watching(model: Any, snapshot: _Snapshot, hook: Callable[[Any], Any]) -> Iterator[None]:
    try:
        with model.register_forward_hook(lambda module, args, results: hook(results)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attribute")
            yield
    finally:
        snapshot.restore()


def export_with_attributes(model: Any, export: Callable[[], Any]) -> tuple[Any, list[str]]:
    """Leaves the model as it was. A tensor that the model reads and then replaces becomes state; the names of its
    other assignments come second."""
    snapshot = _Snapshot(model)
    changes: list[_Assignment] = []
    with _watching(model, snapshot, lambda _: changes.extend(snapshot.assignments())):
        program = export()
    read = {tensor.data_ptr() for tensor in program.constants.values() if _is_plain_tensor(tensor)}
    carried = {
        change.name
        for change in changes
        if _is_plain_tensor(change.old) and isinstance(change.new, torch.Tensor) and change.old.data_ptr() in read
    }

    def write_back(results: Any) -> Any:
        return _write_back([change for change in snapshot.assignments() if change.name in carried], snapshot, results)

    if carried:
        with _watching(model, snapshot, write_back):
            program = export()
    return program, [change.name for change in changes if change.name not in carried and _is_lost(change)]


def warn_of_lost(method: str, names: list[str]) -> None:
    if names:
        log.warning(
            "%s() assigns to %s%s, which the program will not do. If later calls depend on that, keep it in a buffer.",
            method,
            ", ".join(f"'{name}'" for name in names[:3]),
            f" and {len(names) - 3} more" if len(names) > 3 else "",
        )
