"""Watches one trace for what the model changes, and turns its assignments into writes that the graph records.

`torch.export` forgets most assignments, and runs some in-place steps on a plain tensor for real.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchkiln._torch_internals import (
    DisableTorchFunction,
    FakeTensor,
    TracingContext,
    assume,
    buffer_registration_hooks,
    disable_current_modes,
    pytree,
)
from torchkiln.capture.checkpoints import marking_checkpoints
from torchkiln.capture.generator_watch import refusing_entropy, watching_torchs_generator
from torchkiln.capture.grad_modes import inference_mode_as_no_grad, noting_recomputed
from torchkiln.capture.iterators import withheld
from torchkiln.capture.recorder import flat, history_of, is_dense
from torchkiln.capture.snapshot import SYMBOLIC, Snapshot
from torchkiln.capture.tensor_watch import TensorWatch
from torchkiln.capture.wrappers import WRAPPED

_PROMOTED = "kiln_state_"


@dataclass
class Effects:
    """What one call does to the places of a `Snapshot`."""

    # Given a tensor of the same type. Those that hold one tensor both before and after have the same number.
    assigned: dict[str, int] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)  # in place
    rebound: set[str] = field(default_factory=set)  # through .data, which every name of the tensor sees
    read: set[str] = field(default_factory=set)
    # From a place, to one that has its memory after the call.
    moves: set[tuple[str, str]] = field(default_factory=set)
    # Sets of places that the assignments leave in the same memory.
    aliased: list[set[str]] = field(default_factory=list)
    # The changes that no program can repeat, and those of them that store a dynamic size or a number from the data.
    others: list[str] = field(default_factory=list)
    varying: set[str] = field(default_factory=set)
    outcomes: dict[str, Any] = field(default_factory=dict)  # what those places then hold
    made: set[str] = field(default_factory=set)  # the places in `Held.made` that it gave their first tensor
    learning: set[str] = field(default_factory=set)  # what the first result's gradient reaches
    recomputed: set[str] = field(default_factory=set)  # changed within an activation checkpoint
    may_set_generator: bool = False
    # The traced steps, if the model asks what requires a gradient, and so may take others once that changes.
    steps_by_requires_grad: str | None = None


class Held(NamedTuple):
    """Tensors to trace as state, by place."""

    state: Mapping[str, torch.Tensor]
    # For places that have yet to hold such a tensor. It takes the value that the call leaves there.
    made: Mapping[str, torch.Tensor]


def _leaves_behind(results: Any) -> set[int]:
    first = [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor)][:1]
    with DisableTorchFunction():
        return {id(node.variable) for y in first for node in history_of(y) if hasattr(node, "variable")}


def _memory(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _fake_of(tensor: torch.Tensor) -> torch.Tensor:
    """With no step in the graph."""
    mode = TracingContext.get().fake_mode
    assert mode is not None
    with DisableTorchFunction(), disable_current_modes():
        return mode.from_tensor(tensor, static_shapes=True)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _has_same_type(old: Any, new: Any) -> bool:
    if not (is_dense(old) and is_dense(new) and old.dtype == new.dtype):
        return False
    return list(old.shape) == [size.node.hint if isinstance(size, torch.SymInt) else size for size in new.shape]


def _remove_torchs_buffer_hook() -> None:
    """It writes assigned buffers back one after another, and finds them by a name and a position that may be wrong."""
    hooks = buffer_registration_hooks
    for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", "").startswith("torch._functorch")]:
        del hooks[key]


def _write_back(pairs: list[tuple[torch.Tensor, torch.Tensor]], results: Any) -> Any:
    if not pairs:
        return results
    results = pytree.tree_map_only(torch.Tensor, torch.clone, results)
    for old, value in [(old, new.detach().clone()) for old, new in pairs]:
        for ours, theirs in zip(old.shape, value.shape, strict=True):
            assume(ours == theirs)
        old.detach().copy_(value)
    return results


class _Watched(torch.nn.Module):
    """Holds the promoted tensors as its buffers, so that tracing cannot take their values for constants."""

    def __init__(self, model: torch.nn.Module, promoted: list[torch.Tensor]) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)
        for index, tensor in enumerate(promoted):
            self.register_buffer(f"{_PROMOTED}{index}", tensor, persistent=False)

    def registered(self) -> list[torch.Tensor]:
        named = (*self.named_parameters(remove_duplicate=False), *self.named_buffers(remove_duplicate=False))
        return [tensor for _, tensor in named]


def _call(
    model: torch.nn.Module, watch: TensorWatch, made: Mapping[str, torch.Tensor], args: Any, kwargs: Any
) -> tuple[Any, Effects]:
    before = Snapshot(model)

    def present_marks() -> dict[str, Any]:
        tensors = {path: watch.present(tensor) for path, tensor in before.present_tensors().items()}
        return {path: is_dense(tensor) and (id(tensor), _version(tensor)) for path, tensor in tensors.items()}

    try:
        before.substitute(lambda path, value: withheld(path, watch.traced.get(id(value), value)))
        held = {path: tensor for path, tensor in before.tensors.items() if is_dense(tensor)}
        marks = {path: (_version(tensor), tensor.shape) for path, tensor in held.items()}
        places = collections.defaultdict(list)
        for path, tensor in held.items():
            places[id(tensor)].append(path)
        with (
            inference_mode_as_no_grad() if torch.is_grad_enabled() else contextlib.nullcontext(),
            noting_recomputed(present_marks) as recomputed,
            marking_checkpoints(),
            watching_torchs_generator() as suspicion,
            refusing_entropy(),
            watch,
        ):
            results = model(*args, **kwargs)
        after = Snapshot(model)
    finally:
        before.restore()
    results = pytree.tree_map_only(torch.Tensor, watch.present, results)
    objects = {(path, to) for to, new in after.tensors.items() if new is not held.get(to) for path in places[id(new)]}
    after.values.update({path: watch.present(tensor) for path, tensor in after.tensors.items()})
    effects = Effects(written={path for path, tensor in held.items() if _version(tensor) != marks[path][0]})
    effects.recomputed = recomputed
    leaves = _leaves_behind(results)
    effects.learning = {path for path, tensor in held.items() if id(tensor) in leaves}
    effects.may_set_generator = suspicion.is_raised or "default_generator" in before.names
    effects.others = [path for path, tensor in held.items() if tensor.shape != marks[path][1]]
    pairs: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
    for path in before.changed_in(after):
        old, new = before.values.get(path), after.values.get(path)
        if path in held and _has_same_type(old, new):
            pairs[id(old), id(new)] = held[path], after.values[path]
            effects.assigned[path] = hash((id(old), id(new)))
        elif path in made and _has_same_type(made[path], new) and not after.values[path].requires_grad:
            pairs[id(made[path]), id(new)] = watch.present(made[path]), after.values[path]
            effects.made.add(path)
        else:
            effects.others.append(path)
            effects.outcomes[path] = new
            effects.varying |= {path} if isinstance(new, SYMBOLIC) else set()
    moved = {id(value) for value in (*flat(new for _, new in pairs.values()), *pytree.tree_leaves(results))}
    effects.read = {path for path, tensor in held.items() if id(tensor) in watch.read or id(tensor) in moved}
    # A view of a real tensor is fake, and has the memory of the fake that stands for the real one.
    fakes = {key: _fake_of(tensor) for key, tensor in watch.read.items() if pairs and is_dense(tensor)}
    sharing = collections.defaultdict(set)
    for path in held.keys() & after.tensors.keys():
        if is_dense(tensor := after.values[path]):
            sharing[_memory(fakes.get(id(tensor), tensor))].add(path)
    effects.rebound = {path for path, tensor in held.items() if watch.present(tensor) is not tensor}
    effects.moves = {
        (path, to)
        for path, tensor in held.items()
        for to in sharing.get(_memory(fakes.get(id(tensor), tensor)), ())
        if to != path
    }
    effects.moves |= objects
    effects.aliased = [paths for paths in sharing.values() if len({effects.assigned.get(path) for path in paths}) > 1]
    # The others are traced again once they have been promoted, if anything reads them.
    kept = [(old, new) for old, new in pairs.values() if isinstance(old, FakeTensor) and not is_expanded(old)]
    return _write_back(kept + watch.rebound_among(pytree.tree_leaves((args, kwargs))), results), effects


def is_expanded(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _name_promoted(program: Any, names: list[str]) -> None:
    for spec in program.graph_signature.input_specs:
        if spec.target and spec.target.startswith(_PROMOTED):
            name = names[int(spec.target.removeprefix(_PROMOTED))]
            program.constants[name] = program.constants.pop(spec.target)
            spec.target = name


def export_watched(
    model: torch.nn.Module,
    held: Held,
    export: Callable[[torch.nn.Module], Any],
    within: Callable[[], contextlib.AbstractContextManager[Any]],
) -> tuple[Any, Effects]:
    """Traces with the tensors of `held` in their places, and leaves the model as it was.

    `within` is entered inside the trace, around the model's call.
    """
    snapshot = Snapshot(model)
    watch, found = TensorWatch(), []
    try:
        snapshot.substitute(held.state.get)
        state = {**held.state, **{f"{path} (later)": tensor for path, tensor in held.made.items()}}
        registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        promoted = {id(tensor): path for path, tensor in reversed(list(state.items())) if id(tensor) not in registered}
        wrapper = _Watched(model, [state[path] for path in promoted.values()])
        real = wrapper.registered()
        # Autocast leaves a mark in the graph only if it is entered during the trace.
        mixes, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")

        @functools.wraps(model.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            _remove_torchs_buffer_hook()
            watch.begin(real, wrapper.registered())
            with torch.autocast("cpu", dtype) if mixes else contextlib.nullcontext(), within():
                results, effects = _call(model, watch, held.made, args, kwargs)
            found.append(effects)
            return results

        wrapper.forward = forward
        with torch.autocast("cpu", enabled=False):
            program = export(wrapper)
    finally:
        watch.undo()
        snapshot.restore()
    _name_promoted(program, list(promoted.values()))
    for spec in program.graph_signature.input_specs:
        if spec.persistent and spec.target.replace(f"{WRAPPED}.", "") in held.made:
            spec.persistent = False  # its key goes to the tensor that takes its place
    constants = {_memory(tensor) for tensor in program.constants.values() if is_dense(tensor)}
    found[-1].read |= {path for path, t in snapshot.tensors.items() if is_dense(t) and _memory(t) in constants}
    if watch.is_asked_about_gradients:
        found[-1].steps_by_requires_grad = "".join(getattr(part, "code", "") for part in program.graph_module.modules())
    return program, found[-1]
