"""Runs a model in eager mode, keeps track of what each tensor was computed from, and undoes what the run changed."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchkiln._torch_internals import OpOverload, TorchDispatchMode, has_storage
from torchkiln.capture.snapshot import Snapshot

aten = torch.ops.aten
_UNINITIALISED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
# Their schemas do not say that they are written.
_STATISTICS = ("running_mean", "running_var")


class _Contents(NamedTuple):
    """What a storage holds. Equal numbers mean the same operators on the same operands (value numbering)."""

    number: int
    is_arbitrary: bool = False  # another right program may give other values


def flat(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from flat(value)
        else:
            yield value


def history_of(tensor: torch.Tensor) -> Iterator[Any]:
    """The nodes of its autograd graph."""
    seen: set[Any] = {None}
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            yield node
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]


def is_dense(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and value.layout is torch.strided
        and not value.is_nested
        and has_storage(value)
    )


def geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.dtype, tensor.shape, strides, tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    return [
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _STATISTICS
    ]


def written_by(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    places = _written_arguments(op)
    if places and places[0][1] in _STATISTICS and not any(value is True for value in args):
        return []  # not training
    return [
        tensor for tensor in flat(args[i] if i < len(args) else kwargs.get(n) for i, n in places) if is_dense(tensor)
    ]


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._contents: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._backups: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        self._generators: dict[torch.Generator, torch.Tensor] = {}
        self._all_arbitrary = False
        self.begin_call("")

    def begin_call(self, label: str) -> None:
        """Random operators count as the same in calls with the same label."""
        self._label, self._draws = label, 0
        self.reads_data = False
        self.arbitrary_steps: list[int] = []

    @property
    def has_written(self) -> bool:
        return bool(self._backups)

    def _contents_of(self, tensor: torch.Tensor) -> _Contents:
        storage = tensor.untyped_storage()
        return self._contents.get(storage) or _Contents(storage._cdata)

    def number_of(self, value: Any) -> int:
        if is_dense(value):
            return hash((self._contents_of(value).number, geometry(value)))
        return id(value) if isinstance(value, torch.Tensor) else hash(repr(value))

    def is_arbitrary(self, value: Any) -> bool:
        return self._all_arbitrary or (is_dense(value) and self._contents_of(value).is_arbitrary)

    def label(self, tensor: torch.Tensor, label: Any) -> None:
        """Declares what the tensor holds. With None, it is what it held before any run."""
        storage = tensor.untyped_storage()
        self._contents[storage] = _Contents(storage._cdata if label is None else hash(label))

    def undo(self) -> None:
        """Puts back the contents of the tensors that were there before, and the generators."""
        with torch.inference_mode():
            for view, contents in reversed(self._backups.values()):
                view.copy_(contents)
                self.label(view, None)
        for generator, state in self._generators.items():
            generator.set_state(state)
        self._backups, self._generators = {}, {}

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], number: int) -> Any:
        results = op(*args, **kwargs)
        return results.zero_() if op.overloadpacket in _UNINITIALISED else results

    def is_unspecified(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the operator may give one of several results."""
        return False

    def _entering(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def branch(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return branch

    def _back_up(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        place = (storage._cdata, geometry(tensor))
        if storage not in self._made and place not in self._backups:
            # `fill_` writes to an expanded view, but `copy_` would refuse to undo that.
            view = tensor.data[tuple(slice(None if stride else 1) for stride in tensor.stride())]
            self._backups[place] = view, view.clone()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            self.reads_data = True
            self._all_arbitrary = any(map(self.is_arbitrary, flat(args)))
            return op(*(self._entering(value) if callable(value) else value for value in args), **kwargs)
        if op is aten.lift_fresh.default and is_dense(args[0]):
            self.label(args[0], args[0].flatten().contiguous().view(torch.uint8).numpy().tobytes())
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        operands = list(flat((*args, *kwargs.values())))
        written = written_by(op, args, kwargs)
        for tensor in written:
            self._back_up(tensor)
        number = hash((op, *kwargs, *map(self.number_of, operands)))
        is_arbitrary = any(map(self.is_arbitrary, operands)) or self.is_unspecified(op, args, kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        state = generator.get_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        results = self.compute(op, args, kwargs, number)
        if state is not None and not torch.equal(state, generator.get_state()):
            self._generators.setdefault(generator, state)
            self._draws += 1
            number, is_arbitrary = hash((number, self._label, self._draws)), True
        if torch.Tag.data_dependent_output in op.tags or (
            torch.Tag.dynamic_output_shape in op.tags and (op is not aten.index.Tensor or _has_mask(args[1]))
        ):
            self.reads_data = True
            self._all_arbitrary |= is_arbitrary
        if is_arbitrary:
            self.arbitrary_steps.append(hash((op, *(repr(v) for v in operands if isinstance(v, int | float)))))
        given = [tensor.untyped_storage() for tensor in operands if is_dense(tensor)]
        made = [tensor.untyped_storage() for tensor in flat([results]) if is_dense(tensor)]
        made = [storage for storage in made if not any(storage is other for other in given)]
        self._made.update(made)
        for position, storage in enumerate(made + [tensor.untyped_storage() for tensor in written]):
            self._contents[storage] = _Contents(hash((number, position)), is_arbitrary)
        return results


def _has_mask(indices: list[Any]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


class Preserved:
    """Leaves a model as it was. Only the tensors that a run writes to are copied."""

    def __init__(self, models: Sequence[torch.nn.Module], recorder: Recorder) -> None:
        self.snapshot, self._recorder = Snapshot(*models), recorder
        tensors = filter(is_dense, self.snapshot.tensors.values())
        self._tensors = [(t, t.data, t.requires_grad, t.grad if t.is_leaf else None) for t in tensors]

    def restore_tensors(self) -> None:
        self._recorder.undo()
        for tensor, data, requires_grad, grad in self._tensors:
            if tensor.untyped_storage() is not data.untyped_storage() or geometry(tensor) != geometry(data):
                tensor.data = data
            if tensor.is_leaf and (tensor.requires_grad != requires_grad or tensor.grad is not grad):
                tensor.requires_grad, tensor.grad = requires_grad, grad


@contextlib.contextmanager
def preserving(models: Sequence[torch.nn.Module], recorder: Recorder) -> Iterator[Preserved]:
    preserved = Preserved(models, recorder)
    try:
        yield preserved
    finally:
        preserved.restore_tensors()
        preserved.snapshot.restore()
