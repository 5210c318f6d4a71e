"""One method's Python calling convention."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from torchkiln import _arrays, _core, keywords, structure
from torchkiln._arrays import Array
from torchkiln.defaults import Default
from torchkiln.errors import FileError, InputError
from torchkiln.specs import dim_of, tensor_spec_of

Result = TypeVar("Result")


class _Layout(NamedTuple):
    """How an input lay in memory at capture, where the model's results depend on that."""

    tensor: int
    order: list[int] | None = None
    strides: list[int] | None = None

    def check_against(self, shape: Sequence[Any]) -> None:
        axes = range(len(self.strides or ())) if self.order is None else sorted(self.order)
        if list(axes) != list(range(len(shape))):
            raise ValueError("a layout does not fit its input")

    def require(self, view: Array, label: str) -> None:
        expected = self.order or self.strides or []
        if view.ndim != len(expected) or not view.size:
            return  # the program itself refuses a wrong rank
        if self.order is None:
            steps = zip(view.shape, view.strides, expected, strict=True)
            fits = all(size == 1 or stride == step * view.itemsize for size, stride, step in steps)
            wanted = f"with the strides {expected}"
        else:
            fits = view.transpose(expected).flags.c_contiguous
            wanted = "contiguous" if expected == sorted(expected) else f"dense, with its axes in the order {expected}"
        if not fits:
            raise InputError(
                f"{label} lies in memory otherwise than the example did, and the model's results depend on that: it "
                f"reads strides, or writes through reshape() or contiguous(). Pass it {wanted}."
            )


class Signature:
    def __init__(self, spec: _core.MethodSpec, defaults: Mapping[str, Default] | None = None) -> None:
        self.name = spec.name
        self.inputs = tuple(map(tensor_spec_of, spec.inputs))
        self.outputs = tuple(map(tensor_spec_of, spec.outputs))
        self.sizes = tuple(map(dim_of, spec.sizes))
        self.operators = spec.operators
        self._changed = spec.changed_inputs
        self._labels = [f"{self.name}(): '{spec.name}'" for spec in self.inputs]
        self._bfloat16 = [index for index, spec in enumerate(self.inputs) if spec.dtype == "bfloat16"]
        try:
            nesting = json.loads(spec.structure)
            self._trees = {argument["name"]: argument["tree"] for argument in nesting["arguments"]}
            self._names = {a["position"]: a["name"] for a in nesting["arguments"] if a["position"] is not None}
            self.result = nesting["result"]
            self._layouts = [_Layout(**layout) for layout in nesting.get("layouts", ())]
            for layout in self._layouts:
                layout.check_against(self.inputs[layout.tensor].shape)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise FileError(f"The description of {self.name}()'s arguments is damaged: {error!r}") from None
        self._dtypes = {spec.name: spec.dtype for spec in self.inputs if spec.name in self._trees}
        self.defaults = {
            name: default for name, default in (defaults or {}).items() if {name, default.like} <= self._dtypes.keys()
        }
        self._is_flat = all(self._trees.get(self._names.get(i)) == {"tensor": i} for i in range(len(self.inputs)))

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        expected = ", ".join(self._trees)
        named = {self._names[i]: value for i, value in enumerate(args) if i in self._names}
        # None may hold the place of a parameter that was left out at capture.
        last = max(self._names, default=-1)
        if any(i not in self._names and (value is not None or i > last) for i, value in enumerate(args)):
            raise InputError(
                f"{self.name}() takes {len(self._names)} positional arguments ({expected}), but got {len(args)}."
            )
        for name, value in kwargs.items():
            if name in named:
                raise InputError(f"{self.name}() got two values for '{name}'.")
            if name in self._trees:
                named[name] = value
            else:
                keywords.check(self.name, self._trees, self.result, name, value)
        for name, default in self.defaults.items():
            if named.get(name) is None and default.like in named:
                named[name] = default.beside(named[default.like], self._dtypes[name])
        for name, tree in self._trees.items():
            if name not in named and structure.holds_tensors(tree):
                raise InputError(f"{self.name}() is missing the argument '{name}'. It takes: {expected}.")
        return named

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The call's tensors, in the order of `inputs`."""
        if self._is_flat and not kwargs and len(args) == len(self.inputs) and not self.defaults:
            return args
        tensors: list[Any] = [None] * len(self.inputs)
        for name, value in self._named(args, kwargs).items():
            try:
                structure.flatten(self._trees[name], value, name, tensors)
            except InputError as error:
                raise InputError(f"{self.name}(): {error}") from None
        return tensors

    def unflatten(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of a call that has these tensors."""
        named = {name: structure.build(tree, tensors) for name, tree in self._trees.items()}
        args: list[Any] = []
        while len(args) in self._names:
            args.append(named.pop(self._names[len(args)]))
        return tuple(args), named

    def run(self, runner: Callable[[list[Array]], Result], tensors: Sequence[Any]) -> Result:
        """Hands the tensors to the extension, copying only those that are not contiguous."""
        views = [_arrays.view_of(tensor, label) for tensor, label in zip(tensors, self._labels, strict=True)]
        for layout in self._layouts:
            layout.require(views[layout.tensor], self._labels[layout.tensor])
        arrays = [_arrays.dense(view) for view in views]
        for index in self._bfloat16:
            if (
                isinstance(tensors[index], np.ndarray)
                and arrays[index].dtype == np.float32
                and index not in self._changed
            ):
                arrays[index] = _arrays.as_bfloat16(arrays[index])
        for index in self._changed:
            self._check_changeable(views, index)
        results = runner(arrays)
        for index in self._changed:
            if arrays[index] is not views[index]:
                views[index][...] = arrays[index]
        return results

    def _check_changeable(self, views: list[Array], index: int) -> None:
        view = views[index]
        repeats = any(stride == 0 and size > 1 for stride, size in zip(view.strides, view.shape, strict=True))
        shared = any(np.shares_memory(view, other) for i, other in enumerate(views) if i != index)
        if not view.flags.writeable or repeats or shared:
            raise InputError(
                f"{self._labels[index]} is changed in place, so it must be writable and have its own "
                "memory. Pass a copy."
            )

    def call(self, runner: Callable[[list[Array]], list[Array]], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs the method, and gives results of the same kind as the arguments in the model's own structure."""
        tensors = self.flatten(args, kwargs)
        result = structure.build(self.result, list(map(_arrays.converter_for(tensors), self.run(runner, tensors))))
        others = kwargs and {name: value for name, value in kwargs.items() if name not in self._trees}
        return keywords.applied(result, others) if others else result
