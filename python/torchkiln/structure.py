"""How a model's nested arguments and results map to a graph's flat tensors. docs/file-format.md has the trees."""

import collections
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln._arrays import is_torch_tensor
from torchkiln.errors import InputError

Tree = dict[str, Any]

_SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {
    "builtins.tuple": tuple,
    "builtins.list": list,
    "torch.fx.immutable_collections.immutable_list": list,
    "collections.deque": collections.deque,
}
_MAPPINGS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "builtins.dict": dict,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": dict,
    "torch.fx.immutable_collections.immutable_dict": dict,
}


class Output:
    """Stands in for a result class that is not loaded. Its fields go by attribute, by key and by position."""

    def __init__(self, type_name: str, fields: Mapping[Any, Any]) -> None:
        self._type_name = type_name
        self._fields = dict(fields)

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["_fields"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __getitem__(self, key: str | int | slice) -> Any:
        return self._fields[key] if isinstance(key, str) else self.values()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __len__(self) -> int:
        return len(self._fields)

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def keys(self) -> tuple[Any, ...]:
        """The fields' names."""
        return tuple(self._fields)

    def values(self) -> tuple[Any, ...]:
        """The fields' values, in order."""
        return tuple(self._fields.values())

    def items(self) -> tuple[tuple[Any, Any], ...]:
        """Each field's name and value."""
        return tuple(self._fields.items())

    def __repr__(self) -> str:
        return f"Output[{self._type_name}]({', '.join(f'{key}={value!r}' for key, value in self.items())})"


def _registered_class(name: str) -> Any:
    """Only classes that the process has already given to PyTorch count: a name from a file imports nothing."""
    pytree = sys.modules.get("torch.utils._pytree")
    return pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name) if pytree else None


def _fixed_value(tree: Tree) -> Any:
    return float(tree["real"]) if "real" in tree else tree["value"]


def as_complex(pairs: Any) -> Any:
    if is_torch_tensor(pairs):
        return sys.modules["torch"].view_as_complex(pairs)
    wide = np.promote_types(pairs.dtype, np.float32)
    return pairs.astype(wide, copy=False).view(np.promote_types(wide, np.complex64))[..., 0]


def _whole_number(value: Any, name: str) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not -(2**63) <= value < 2**63:
        raise InputError(f"'{name}' must be a whole number that fits in 64 bits, but is {value!r}.")
    return np.array(value, np.int64)


def build(tree: Tree, tensors: Sequence[Any]) -> Any:
    """The nested value that `tree` describes."""
    if "tensor" in tree:
        return tensors[tree["tensor"]]
    if "number" in tree:
        return tensors[tree["number"]].item()
    if "complex" in tree:
        return as_complex(tensors[tree["complex"]])
    if "items" not in tree:
        return _fixed_value(tree)
    kind, items = tree["type"], [build(item, tensors) for item in tree["items"]]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](items)
    fields = dict(zip(tree.get("keys", range(len(items))), items, strict=True))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](fields)
    if (known := _registered_class(kind)) is not None:
        try:
            return known(**fields) if "keys" in tree else known(items)
        except TypeError:
            pass  # its constructor wants more than its fields
    return Output(kind, fields)


def holds_tensors(tree: Tree) -> bool:
    return "tensor" in tree or "number" in tree or any(map(holds_tensors, tree.get("items", ())))


def _check_fixed(tree: Tree, value: Any, name: str) -> None:
    expected = _fixed_value(tree)
    if not (is_torch_tensor(value) or isinstance(value, np.ndarray)):
        both_nan = (
            isinstance(value, float) and isinstance(expected, float) and math.isnan(value) and math.isnan(expected)
        )
        if both_nan or value == expected:
            return
    shown = "a tensor" if hasattr(value, "shape") else repr(value)
    raise InputError(
        f"'{name}' was fixed at {expected!r} when the model was captured, but is {shown} here. "
        "To let it vary, compile with a 0-d tensor in its place."
    )


def _children(tree: Tree, value: Any, name: str) -> list[tuple[Any, Any]]:
    keys, count = tree.get("keys"), len(tree["items"])
    if keys is not None and isinstance(value, Mapping):
        if set(value) != set(keys):
            raise InputError(f"'{name}' has the keys {list(value)}, but this program takes {keys}.")
        return [(key, value[key]) for key in keys]
    if isinstance(value, tuple | list) and tree["type"] not in _MAPPINGS:
        if len(value) != count:
            raise InputError(f"'{name}' has {len(value)} items, but this program takes {count}.")
        return list(zip(keys or range(count), value, strict=True))
    if keys is not None and all(isinstance(key, str) and hasattr(value, key) for key in keys):
        return [(key, getattr(value, key)) for key in keys]
    raise InputError(
        f"'{name}' is a {type(value).__name__}, but this program takes a {tree['type'].rpartition('.')[2]}."
    )


def flatten(tree: Tree, value: Any, name: str, tensors: list[Any]) -> None:
    """Puts each tensor of `value` in its place in `tensors`, and checks the rest against `tree`."""
    if "tensor" in tree:
        tensors[tree["tensor"]] = value
    elif "number" in tree:
        tensors[tree["number"]] = _whole_number(value, name)
    elif "items" not in tree:
        _check_fixed(tree, value, name)
    else:
        for item, (key, child) in zip(tree["items"], _children(tree, value, name), strict=True):
            flatten(item, child, f"{name}.{key}", tensors)
