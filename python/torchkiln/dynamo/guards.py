"""Makes Dynamo's checks of a frozen model quick.

Before each call Dynamo walks every submodule and attribute that it traced, which for a small network takes a fifth as
long as the engine does. Here one guard stands for all those that depend only on the modules' own dictionaries. It
makes the same walk, but only after one of the dictionaries has changed.
"""

import functools
import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch._C._dynamo.guards import dict_version
from torch._dynamo import source as sources
from torch._dynamo.symbolic_convert import InstructionTranslator

# From a module, each key is an attribute's name or a key of one of `_REGISTRIES`.
Path = tuple[str, ...]

_REGISTRIES = ("_modules", "_parameters", "_buffers")
_ABSENT = object()
# For each kind of value, the guards that `_describe` says enough for.
_OF_MODULE = {"TYPE_MATCH", "NOT_PRESENT_IN_GENERIC_DICT"}
_OF_REGISTRY = {"TYPE_MATCH", "SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "DICT_CONTAINS", "DICT_NOT_CONTAINS"}
_OF_CONSTANT = {"CONSTANT_MATCH", "EQUALS_MATCH"}
_OF_TUPLE = {*_OF_CONSTANT, "TYPE_MATCH", "SEQUENCE_LENGTH"}


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in (bool, int, float, str, type(None))


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        return type(value), value.dtype, value.device, value.shape, value.stride(), value.requires_grad
    if type(value) is dict:
        return tuple(value)
    return repr(value) if _is_constant(value) else type(value)


def _entries(holder: Any) -> dict[str, Any]:
    return vars(holder) if isinstance(holder, torch.nn.Module) else holder if type(holder) is dict else {}


class _Stamp:
    """Tells whether any of the modules or dictionaries has changed since it was made."""

    def __init__(self, holders: Iterable[Any]) -> None:
        holders = list(holders)
        self._modules = [holder for holder in holders if isinstance(holder, torch.nn.Module)]
        self._registries = [holder for holder in holders if type(holder) is dict]

    def of(self, root: Any) -> list[Any]:
        dictionaries = [vars(root), *map(vars, self._modules), *self._registries]
        return [type(root), *map(type, self._modules), *map(dict_version, dictionaries)]


class _SameModel:
    """True of any module that has the traced one's classes, constants and kinds of weight along the paths."""

    def __init__(self, root: Any, paths: Iterable[Path]) -> None:
        self._paths = sorted({path[:length] for path in paths for length in range(1, len(path) + 1)})
        self._expected = list(map(_describe, self._walk(root).values()))
        # By the identity of the modules that have passed.
        self._passed: dict[int, tuple[_Stamp, list[Any], Any]] = {}

    def _walk(self, root: Any) -> dict[Path, Any]:
        values: dict[Path, Any] = {(): root}
        for path in self._paths:
            values[path] = _entries(values[path[:-1]]).get(path[-1], _ABSENT)
        return values

    def __call__(self, root: Any) -> bool:
        key, passed = id(root), self._passed
        if (known := passed.get(key)) and known[0].of(root) == known[1]:
            return True
        values = self._walk(root)
        if list(map(_describe, values.values())) != self._expected:
            return False
        stamp = _Stamp(value for value in values.values() if value is not root)
        passed[key] = stamp, stamp.of(root), weakref.ref(root, lambda _: passed.pop(key, None))
        return True


def _is_own_attribute(module: Any, name: str) -> bool:
    is_plain = not any("__getattribute__" in vars(kind) for kind in type(module).__mro__[:-1])
    return is_plain and name in vars(module) and not inspect.isdatadescriptor(getattr(type(module), name, None))


class _Locator:
    """Finds the outermost module that a source is reached from by plain look-ups."""

    def __init__(self, frame: Any) -> None:
        self._scope = {"L": frame.local_scope, "G": frame.global_scope}
        self._values: dict[Any, Any] = {}
        self.locate = functools.cache(self._locate)

    def _as_root(self, source: Any) -> tuple[Any, Path, Any] | None:
        try:
            value = source.get_value(self._scope, {}, self._values)
        except Exception:  # it needs Dynamo's helpers, or is the user's own code
            return None
        return (source, (), value) if isinstance(value, torch.nn.Module) else None

    def _locate(self, source: Any) -> tuple[Any, Path, Any] | None:
        """That module's source, the path from it, and the value at the end."""
        if not (found := isinstance(source, sources.ChainedSource) and self.locate(source.base)):
            return self._as_root(source)
        root, path, holder = found
        kind = type(source)
        if kind in (
            sources.NNModuleSource,
            sources.UnspecializedNNModuleSource,
            sources.UnspecializedBuiltinNNModuleSource,
        ):
            return root, path, holder
        if kind in (sources.AttrSource, sources.UnspecializedParamBufferSource) and isinstance(holder, torch.nn.Module):
            if _is_own_attribute(holder, source.member):
                return root, (*path, source.member), vars(holder)[source.member]
        elif type(holder) is dict and path[-1] in _REGISTRIES:
            if kind is sources.ConstDictKeySource:
                return root, path, list(holder)[source.index]  # the registry's description has its keys
            if kind is sources.DictGetItemSource:
                key = source.index
                if isinstance(key, sources.ConstDictKeySource) and key.base == source.base:
                    key = list(holder)[key.index]
                if isinstance(key, str) and key in holder:
                    return root, (*path, key), holder[key]
        elif kind is sources.GetItemSource and type(holder) is tuple and _is_constant(holder):
            return (root, path, holder[source.index]) if type(source.index) is int else None
        return None


def _replaceable(path: Path, value: Any) -> set[str]:
    if isinstance(value, torch.nn.Module):
        return _OF_MODULE
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return {"TENSOR_MATCH"} if len(path) > 1 and path[-2] in _REGISTRIES else set()
    if type(value) is dict:
        return _OF_REGISTRY if path[-1] in _REGISTRIES else set()
    return set() if not _is_constant(value) else _OF_TUPLE if type(value) is tuple else _OF_CONSTANT


def _same_model(builder: Any, guard: Any, paths: list[Path]) -> None:
    check = _SameModel(builder.get(guard), paths)
    builder.get_guard_manager(guard).add_lambda_guard(check, [f"{guard.name} is as it was traced"], guard.user_stack)


def merge_module_guards() -> None:
    """For the graph that Dynamo is compiling, all of whose parameters and buffers must be frozen."""
    frame = InstructionTranslator.current_tx().output
    locator, kept = _Locator(frame), []
    paths: dict[Any, list[Path]] = {}
    for guard in frame.guards:
        root, path, value = locator.locate(guard.originating_source) or (None, (), None)
        if not path or guard.create_fn_name() not in _replaceable(path, value):
            kept.append(guard)
        elif guard.create_fn_name() == "NOT_PRESENT_IN_GENERIC_DICT":
            paths.setdefault(root, []).append((*path, guard.create_fn.keywords["attr"]))
        else:
            paths.setdefault(root, []).append(path)
    frame.guards.clear()
    frame.guards.update(kept, [root.make_guard(functools.partial(_same_model, paths=p)) for root, p in paths.items()])
