"""Every Python value that a model holds, at any depth, so that changes can be found and undone."""

import array
import collections
import enum
import functools
import itertools
import operator
import pickle
import random
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchkiln._torch_internals import FakeTensor
from torchkiln.capture import own_code
from torchkiln.capture.wrappers import WRAPPED

Items = dict[Any, Any]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Their objects are shared with the rest of the process, which may change them meanwhile.
_SERVICES = frozenset(
    {"logging", "threading", "queue", "concurrent", "multiprocessing", "asyncio", "_io", "typing", "abc", "torchkiln"}
)
_TORCH_DATA = ("torch.nn", "torch.ao", "torch.distributions", "torch.optim")
_NOT_IN_A_CALL = ("__init__", "__post_init__", "__repr__", "__getstate__", "__setstate__")
# What PyTorch and libraries note on a tensor.
_TENSOR_NOTES = ("_is_", "_dynamo", "persistent")
_FAKE_FIELDS = frozenset({*dir(FakeTensor), *FakeTensor.__annotations__})
# A longer table of plain values, such as a vocabulary, is compared as a whole.
_MOST_NAMED_ITEMS = 256
# A larger NumPy array is data that the model refers to.
_MOST_ARRAY_BYTES = 1 << 26


class _Absent(enum.Enum):
    ABSENT = enum.auto()


@dataclass
class _Holder:
    """A container, or the attributes of an object."""

    read: Callable[[], Items]
    write: Callable[[Items], None]
    path: str | None = None

    def __post_init__(self) -> None:
        self.before = self.read()


def _of_dict(mapping: Any) -> _Holder:
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict

    def write(items: Items) -> None:
        if list(base.keys(mapping)) != list(items):
            base.clear(mapping)
        for key, value in items.items():
            base.__setitem__(mapping, key, value)

    return _Holder(lambda: dict(base.items(mapping)), write)


def _of_collection(collection: Any) -> _Holder:
    def write(items: Items) -> None:
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(items.values())

    return _Holder(lambda: dict(enumerate(collection)), write)


def _of_attributes(owner: Any, read: Callable[[], Items], base: Any = object) -> _Holder:
    def write(items: Items) -> None:
        now = read()
        for name in now.keys() - items.keys():
            base.__delattr__(owner, name)
        for name, value in items.items():
            if name not in now or now[name] is not value:
                base.__setattr__(owner, name, value)

    return _Holder(read, write)


def _slots(owner: Any) -> Items:
    members = (member for kind in type(owner).__mro__ if "__slots__" in vars(kind) for member in vars(kind).values())
    names = (member.__name__ for member in members if isinstance(member, types.MemberDescriptorType))
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


def _class_data(kind: type) -> Items:
    return {
        name: value
        for name, value in vars(kind).items()
        if not (name.startswith("__") or callable(value) or hasattr(type(value), "__get__"))
    }


def _of_variable(variables: Items, name: str) -> _Holder:
    def write(items: Items) -> None:
        if items:
            variables.update(items)
        else:
            del variables[name]

    return _Holder(lambda: {name: variables[name]} if name in variables else {}, write)


def _tensor_attributes(tensor: torch.Tensor) -> Items:
    if isinstance(tensor, FakeTensor):
        return {name: value for name, value in vars(tensor).items() if name[0] != "_" and name not in _FAKE_FIELDS}
    return {name: value for name, value in vars(tensor).items() if not name.startswith(_TENSOR_NOTES)}


def _defaults(function: types.FunctionType) -> Items:
    return {name: value for name in ("__defaults__", "__kwdefaults__") if (value := getattr(function, name))}


def _identities(items: Items) -> list[Any]:
    return [(hash(key), id(value)) for key, value in items.items()]


def _cell_contents(cell: types.CellType) -> Items:
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def _is_service(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    return package in _SERVICES or (package == "torch" and not kind.__module__.startswith(_TORCH_DATA))


def hidden_state(value: Any) -> tuple[Any, Callable[[], Any]] | None:
    """What an object holds that no attribute shows, and a function that puts it back."""
    if isinstance(value, random.SystemRandom):
        return object(), lambda: None
    if isinstance(value, random.Random):
        numbers = value.getstate()
        return numbers, lambda: value.setstate(numbers)
    if isinstance(value, np.random.RandomState):
        legacy = value.get_state(legacy=False)
        return pickle.dumps(legacy), lambda: value.set_state(legacy)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator.state
        return pickle.dumps(bits), lambda: setattr(value.bit_generator, "state", bits)
    if isinstance(value, array.array):
        items = value[:]
        return items.tobytes(), lambda: value.__setitem__(slice(None), items)
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_ARRAY_BYTES:
        copy = value.copy()
        return (copy.shape, copy.tobytes()), lambda: np.copyto(value, copy)
    return None


def is_same(first: Any, second: Any) -> bool:
    """Of two of a snapshot's values. Tensors are the same only if they are one object."""
    if first is second:
        return True
    if type(first) is not type(second) or isinstance(first, (torch.Tensor, np.ndarray, *SYMBOLIC)):
        return False
    equal = first == second
    return bool(equal or (first != first and second != second)) if isinstance(equal, bool | np.bool_) else False


def _join(path: str, key: Any, position: int) -> str:
    name = key if isinstance(key, str | int) else f"#{position}"
    return f"{path}.{name}" if path else str(name)


def _rebuilt(original: tuple[Any, ...], items: list[Any]) -> Any:
    if all(map(operator.is_, original, items)):
        return original
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


class Snapshot:
    """`values` maps each place, named as in a `state_dict`, to a tensor or to something for `is_same` to compare.

    The user's own code is followed from `forward`, by the names that it uses, to its methods and global variables.
    It calls no tensor operator, so it can be taken during a trace. What tensors contain is left to `Recorder`.
    """

    def __init__(self, *models: torch.nn.Module) -> None:
        self.values: dict[str, Any] = {}
        self._holders: list[tuple[_Holder, dict[Any, str]]] = []
        self._hidden: list[tuple[Any, Any, Callable[[], Any]]] = []
        self._no_hooks: list[Items] = []
        self.names = {"forward"}
        # What to do if the code turns out to use a name.
        self._if_named: dict[str, list[Callable[[], Any]]] = collections.defaultdict(list)
        self._variables: set[tuple[int, str]] = set()
        # Modules come first, so that each has its registered name, and the user's come before Kiln's wrappers.
        listed: set[torch.nn.Module] = set()
        named = [pair for model in models for pair in model.named_modules(listed)]
        modules = sorted(named, key=lambda pair: -pair[0].count(WRAPPED))
        self._waiting: collections.deque[tuple[str, Any]] = collections.deque(
            (".".join(part for part in name.split(".") if part != WRAPPED), module) for name, module in modules
        )
        self._seen: dict[int, tuple[str, Any]] = {id(value): (path, value) for path, value in self._waiting}
        while self._waiting:
            self._open(*self._waiting.popleft())

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {path: value for path, value in self.values.items() if isinstance(value, torch.Tensor)}

    def changed_in(self, later: "Snapshot") -> list[str]:
        absent = _Absent.ABSENT
        paths = {**self.values, **later.values}
        return [path for path in paths if not is_same(self.values.get(path, absent), later.values.get(path, absent))]

    def present_tensors(self) -> dict[str, Any]:
        """What is now in each place that held a tensor. It is quicker than a new snapshot."""
        tensors = self.tensors
        for holder, paths in self._holders:
            if places := [(key, path) for key, path in paths.items() if path in tensors]:
                now = holder.read()
                tensors.update({path: now.get(key) for key, path in places})
        return tensors

    def probe(self, path: str) -> Callable[[], Any]:
        """A quick function whose result changes when the model changes that place, or one that leads to it."""

        def leads_there(place: str) -> bool:
            return f"{path}.".startswith(f"{place}.") or path == f"{place}[...]"

        places = [(holder, key) for holder, paths in self._holders for key, p in paths.items() if leads_there(p)]
        values = [holder.before[key] for holder, key in places]
        owners = [holder for holder, _ in self._holders if holder.path in (path.rpartition(".")[0], path[:-5])]
        # A place that does not exist yet shows as a change in the size of what will hold it.
        owners = [] if path in self.values and not path.endswith("[...]") else owners
        added = path.rpartition(".")[2]

        def probe() -> Any:
            items = [holder.read().get(key) for holder, key in places]
            memories = [item.untyped_storage()._cdata for item in items if isinstance(item, torch.Tensor)]
            tables = [
                _identities(holder.read()) if path.endswith("[...]") else added in map(str, holder.read())
                for holder in owners
            ]
            return list(map(id, items)), memories, tables, [(hidden_state(value) or ())[:1] for value in values]

        return probe

    def substitute(self, replace: Callable[[str, Any], Any]) -> None:
        """Puts `replace(path, value)` in each place of the model. `restore` undoes it."""

        def replaced(path: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return _rebuilt(value, [replaced(_join(path, i, i), item) for i, item in enumerate(value)])
            if (new := replace(path, value)) is not value:
                self.values[path] = new
            return new

        for holder, paths in self._holders:
            new = {key: replaced(path, holder.before[key]) for key, path in paths.items()}
            if any(value is not holder.before[key] for key, value in new.items()):
                holder.write(holder.before | new)

    def restore(self) -> None:
        for hooks in self._no_hooks:
            hooks.clear()
        for holder, _ in self._holders:
            now, before = holder.read(), holder.before
            if len(now) != len(before) or not all(
                map(operator.is_, itertools.chain(now, now.values()), itertools.chain(before, before.values()))
            ):
                holder.write(before)
        for value, state, put_back in self._hidden:
            if (hidden_state(value) or (None,))[0] != state:
                put_back()

    def switch(self) -> Callable[[bool], None]:
        """A function that makes again, or undoes, the changes since the snapshot. It leaves any later ones alone."""
        changes = []
        for holder, _ in self._holders:
            now, absent = holder.read(), _Absent.ABSENT
            if keys := {
                key for key in holder.before | now if holder.before.get(key, absent) is not now.get(key, absent)
            }:
                changes.append((holder, now, keys))

        def switch(is_made: bool) -> None:
            for holder, now, keys in changes:
                others = {key: value for key, value in holder.read().items() if key not in keys}
                holder.write((now if is_made else holder.before) | others)

        return switch

    def _note(self, path: str, value: Any) -> str:
        while path in self.values:
            path += "'"
        self.values[path] = value
        if type(value) in _ATOMS or isinstance(value, (enum.Enum, np.generic, *SYMBOLIC)):
            return path
        if isinstance(value, type | types.ModuleType):
            if own_code.is_own_class(value) if isinstance(value, type) else own_code.is_own_module(value):
                self._wait_for(value.__name__, value)
        elif type(value) is collections.OrderedDict and not value and "_hooks" in path:
            self.values[path] = type(value)
            self._no_hooks.append(value)  # most of a model's containers, so worth a shortcut
        elif isinstance(value, torch.Tensor):
            if not isinstance(value, FakeTensor):
                self._holders.append((_of_dict(vars(value)), {}))
            if _tensor_attributes(value):
                self._wait_for(path, value)
        elif isinstance(value, tuple):
            self.values[path] = type(value)
            for index, item in enumerate(value):
                self._note(_join(path, index, index), item)
        elif id(value) in self._seen:
            self.values[path] = ("the same as", self._seen[id(value)][0])
        elif isinstance(value, weakref.ref):
            self.values[path] = type(value)
        elif (hidden := hidden_state(value)) is not None:
            self.values[path] = hidden[0]
            self._hidden.append((value, *hidden))
        elif isinstance(value, Iterator) and not hasattr(value, "__dict__"):
            self.values[path] = (repr(value), operator.length_hint(value))
        elif isinstance(value, torch.nn.Module) or not _is_service(type(value)):
            if isinstance(value, dict | list | set | collections.deque) or hasattr(value, "__dict__") or _slots(value):
                self.values[path] = getattr(value, "__code__", type(value))
            self._wait_for(path, value)
        return path

    def _wait_for(self, path: str, value: Any) -> None:
        if id(value) not in self._seen:
            self._seen[id(value)] = path, value
            self._waiting.append((path, value))

    def _hold(self, path: str, holder: _Holder, skipped: tuple[str, ...] = ()) -> None:
        items, holder.path = holder.before, path
        if len(items) > _MOST_NAMED_ITEMS and _ATOMS.issuperset(map(type, items.values())):
            self.values[f"{path}[...]"] = list(items), items
            items = {}
        paths = {
            key: self._note(_join(path, key, position), item)
            for position, (key, item) in enumerate(items.items())
            if not (isinstance(key, str) and key in skipped)
        }
        self._holders.append((holder, paths))

    def _open(self, path: str, value: Any) -> None:
        if isinstance(value, type):
            self._hold(path, _of_attributes(value, functools.partial(_class_data, value), type))
            for name, member in vars(value).items() if own_code.is_own_class(value) else ():
                if (function := own_code.function_of(member)) and name not in _NOT_IN_A_CALL:
                    self._when_named(name, functools.partial(self._wait_for, f"{path}.{name}", function))
        elif isinstance(value, types.ModuleType):
            for name in [name for name in vars(value) if not name.startswith("__")]:
                self._when_named(name, functools.partial(self._hold_variable, vars(value), name))
        elif isinstance(value, torch.Tensor):
            self._hold(path, _of_attributes(value, functools.partial(_tensor_attributes, value)))
        elif isinstance(value, types.FunctionType):
            self._open_function(path, value)
        elif isinstance(value, types.MethodType):
            self._note(_join(path, "__self__", 0), value.__self__)
            self._note(_join(path, "__func__", 0), value.__func__)
        elif isinstance(value, functools.partial):
            self._note(_join(path, "args", 0), (value.func, *value.args, value.keywords))
        elif isinstance(value, dict):
            self._hold(path, holder := _of_dict(value))
            if len(holder.before) > 1:
                self.values.setdefault(f"{path}[...]", list(map(hash, holder.before)))  # the keys' order
        elif isinstance(value, list | set | collections.deque | bytearray):
            self._hold(path, _of_collection(value))
        else:
            self._open_object(path, value)

    def _when_named(self, name: str, action: Callable[[], Any]) -> None:
        if name in self.names or name.startswith("__"):  # syntax calls those
            action()
        else:
            self._if_named[name].append(action)

    def _hold_variable(self, variables: Items, name: str) -> None:
        if (id(variables), name) not in self._variables:
            self._variables.add((id(variables), name))
            self._hold(str(variables.get("__name__", "globals")), _of_variable(variables, name))

    def _open_function(self, path: str, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            holder = _of_attributes(cell, functools.partial(_cell_contents, cell))
            paths = {key: self._note(_join(path, name, 0), item) for key, item in holder.before.items()}
            self._holders.append((holder, paths))
        if not own_code.is_own_file(function.__code__.co_filename):
            return
        self._hold(path, _of_dict(vars(function)))
        self._hold(path, _of_attributes(function, functools.partial(_defaults, function)))
        names = own_code.names_in(function.__code__)
        for name in names.of_globals:
            self._hold_variable(function.__globals__, name)
        self.names.update(names.of_anything)
        for action in [action for name in names.of_anything for action in self._if_named.pop(name, ())]:
            action()

    def _open_object(self, path: str, value: Any) -> None:
        attributes = getattr(value, "__dict__", None)
        registries = _REGISTRIES if isinstance(value, torch.nn.Module) else ()
        if isinstance(attributes, dict):
            for name in registries:
                if isinstance(attributes[name], dict):
                    self._hold(path, _of_dict(attributes[name]))
            self._hold(path, _of_dict(attributes), registries)
        if hasattr(type(value), "__slots__"):
            self._hold(path, _of_attributes(value, functools.partial(_slots, value)))
        for kind in type(value).__mro__ if attributes is not None else ():
            if id(kind) not in self._seen and kind.__module__.partition(".")[0] not in (
                "builtins",
                "torch",
                *_SERVICES,
            ):
                self._wait_for(kind.__name__, kind)
