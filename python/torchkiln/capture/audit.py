"""Decides what becomes of each change that a model makes to itself: it is state, it is harmless, or it is refused."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from torchkiln import _core
from torchkiln._torch_internals import pytree
from torchkiln.capture import aliases, dynamic
from torchkiln.capture.assignments import Effects, Held, is_expanded
from torchkiln.capture.diagnosis import Line, advice
from torchkiln.capture.eager import EagerCall, one_at_a_time
from torchkiln.capture.first_call import FirstCall
from torchkiln.capture.generators import SharedGenerators
from torchkiln.capture.recorder import Recorder, is_dense, preserving
from torchkiln.capture.snapshot import Snapshot, is_same
from torchkiln.errors import CaptureError

_KEEP_IN_A_BUFFER = (
    "Keep it in a buffer that exists from the start and keeps its shape and dtype, and choose with torch.where in "
    "place of `if`. If only the first call sets it, call the model once before compiling."
)


class Capture(list[_core.ExportedMethod]):
    """Captured methods, and the calls to replay them against."""

    def __init__(
        self, methods: Iterable[_core.ExportedMethod], calls: Iterable[EagerCall] = (), effects: Iterable[Effects] = ()
    ) -> None:
        super().__init__(methods)
        self.calls = list(calls)
        self.steps_by_requires_grad = [each.steps_by_requires_grad for each in effects]


@dataclass(frozen=True)
class _Traced:
    call: EagerCall
    effects: Effects


class _SettlesError(Exception):
    """Is given a call whose changes only the first call makes, and which later ones depend on."""


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone()
    return torch.nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copy


def _described(value: Any) -> Any:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


class Audit:
    """Covers all the methods of one model, since each may read what another changes."""

    def __init__(self, for_training: bool, every_path: bool = False) -> None:
        self.for_training, self.every_path = for_training, every_path
        # Once it is set, the models are as that call leaves them.
        self.first_call: FirstCall | None = None
        # What to trace as state in each of these places: a plain tensor itself, or a copy with memory of its own.
        self.state: dict[str, torch.Tensor] = {}
        self._traced: list[_Traced] = []
        self._replayed: list[EagerCall] = []
        self._copied: set[str] = set()

    def add(self, call: EagerCall, effects: Sequence[Effects]) -> None:
        """With the effects of each of the call's examples."""
        self._replayed.append(call)
        for example, each in zip((call.example, *call.other_examples), effects, strict=True):
            self._traced.append(_Traced(replace(call, example=example), each))

    def held(self) -> Held:
        return Held(self.state, {})

    def held_at_first(self, model: torch.nn.Module) -> Held:
        """For a trace from before the first call."""
        assert self.first_call is not None
        made, registered = self.first_call.made, set(map(id, model.buffers()))
        return Held(
            {path: tensor for path, tensor in self.state.items() if path not in made},
            {path: self.state.get(path, t) for path, t in made.items() if path in self.state or id(t) in registered},
        )

    def add_first(self, call: EagerCall, held: Held, effects: Effects, later: Effects) -> None:
        """Of a trace from before the first call, which must make all of that call's changes or none."""
        assert self.first_call is not None
        paths = self.first_call.unexplained(effects, later, set(held.made))
        what = "changes '{}' on its first call, in a way that a program cannot repeat"
        if self.for_training and not call.in_evaluation_mode and not paths:
            paths = list(effects.learning ^ later.learning)
            what = "trains '{}' on its first call or on later ones, but not on both"
        if paths:
            with self.first_call.taken(False):
                change = call.first_change(Snapshot(call.model).probe(min(paths)))
            fix = advice("Call the model once before compiling.", Line(change.line.text if change else ""))
            raise CaptureError(f"{call.name}() {what.format(min(paths))}.{fix}")
        self._traced.append(_Traced(call, replace(effects, others=[])))

    def run(self, capture: Callable[["Audit"], list[_core.ExportedMethod]]) -> Capture:
        """`capture` traces every method, and is called again if the traces show more state."""
        with one_at_a_time:
            try:
                return self._run_settled(capture)
            except CaptureError:
                if not any(call.other_examples for call in self._replayed):
                    raise
            return Audit(self.for_training).run(capture)  # what was refused may lie on another path

    def _run_settled(self, capture: Callable[["Audit"], list[_core.ExportedMethod]]) -> Capture:
        try:
            return self._run(capture)
        except _SettlesError as error:
            self.first_call = FirstCall(self._models, *error.args)
        with self.first_call.taken(True):
            return self._run(capture)

    def _run(self, capture: Callable[["Audit"], list[_core.ExportedMethod]]) -> Capture:
        generators = SharedGenerators()
        while True:
            self._traced, self._replayed = [], []
            methods = capture(self)
            if not self._revise():
                break
        generators.check([traced.call for traced in self._traced])
        self._check_aliases()
        self._check_made()
        for traced in self._traced:
            if traced.effects.may_set_generator:
                generators.check_torchs(traced.call)
            if traced.effects.recomputed and self.for_training and not traced.call.in_evaluation_mode:
                self._check_recomputed(traced)
            if traced.effects.others:
                self._check_harmless(traced)
        return Capture(methods, self._replayed, (traced.effects for traced in self._traced))

    @property
    def _made(self) -> Collection[str]:
        return self.first_call.made if self.first_call else ()

    @property
    def _models(self) -> list[torch.nn.Module]:
        return [traced.call.model for traced in self._traced]

    def _union(self, places: Callable[[Effects], Iterable[str]]) -> set[str]:
        return {path for traced in self._traced for path in places(traced.effects)}

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {path: tensor for path, tensor in Snapshot(*self._models).tensors.items() if is_dense(tensor)}

    def _registered(self) -> set[int]:
        return {id(tensor) for model in self._models for tensor in (*model.parameters(), *model.buffers())}

    def _kept(self, tensors: dict[str, torch.Tensor]) -> list[str]:
        """The places that are state. An assignment to a plain attribute that nothing reads is left out."""
        registered = self._registered()
        read = self._union(lambda effects: effects.read) | self.state.keys()
        assigned, written = self._union(lambda effects: effects.assigned), self._union(lambda effects: effects.written)
        return [
            path
            for path, tensor in tensors.items()
            if path in written
            or ((path in assigned or path in self._made) and (path in read or id(tensor) in registered))
        ]

    def _revise(self) -> bool:
        assigned = self._union(lambda effects: effects.assigned)
        if not (assigned or self._made or self._union(lambda effects: effects.written)):
            return False
        tensors, before = self._tensors(), dict(self.state)
        registered = self._registered()
        overlapping = aliases.overlapping(tensors)
        copies: dict[tuple[Any, ...], torch.Tensor] = {}

        def fate(path: str) -> tuple[Any, ...]:
            return id(tensors[path]), *(traced.effects.assigned.get(path) for traced in self._traced)

        for path in self._kept(tensors):
            tensor = tensors[path]
            parts_ways = any(fate(other) != fate(path) for other in overlapping[path])
            if path in assigned and path not in self._copied and (parts_ways or is_expanded(tensor)):
                self.state[path] = copies.setdefault(fate(path), _copy(tensor))
                self._copied.add(path)
            elif id(tensor) not in registered:
                self.state.setdefault(path, tensor)
        return any(tensor is not before.get(path) for path, tensor in self.state.items())

    def _check_aliases(self) -> None:
        if not (self.for_training or self._union(lambda effects: effects.assigned)):
            return
        tensors = self._tensors()
        effects = [traced.effects for traced in self._traced]
        trained = {path for path, tensor in tensors.items() if self.for_training and _is_trained(tensor)}
        kept = set(self._kept(tensors))
        if conflict := aliases.parted_but_written(effects, tensors, kept, self._copied, trained):
            index, path, other = conflict
            self._refuse(
                self._traced[index].call,
                path,
                f"assigns to '{path}', which shares memory with '{other}' on some calls, "
                "and one of them is changed in place",
                "Give each its own memory with clone().",
            )
        registered = self._registered()
        used = self._union(lambda each: each.read) | {path for path, t in tensors.items() if id(t) in registered}
        aliases.check_trained(tensors, trained, used - self._copied)

    def _check_made(self) -> None:
        if self.first_call is None:
            return
        changing = self._union(lambda effects: effects.written | effects.rebound)
        changing |= {path for path, tensor in self._tensors().items() if self.for_training and _is_trained(tensor)}
        for path, others in self.first_call.sharing.items():
            if others and changing & {path, *others}:
                what = f"makes '{path}' share memory with '{others[0]}', and one of them is changed in place"
                with self.first_call.taken(False):
                    self._refuse(self._traced[0].call, path, what, "Give each its own memory with clone().")

    def _check_recomputed(self, traced: _Traced) -> None:
        if paths := traced.effects.recomputed.intersection(self._kept(self._tensors())):
            raise CaptureError(
                f"{traced.call.name}() changes '{min(paths)}' within an activation checkpoint. PyTorch changes it "
                "again in the backward pass, and a trainer would not.\n"
                "  Fix: Call that layer outside the checkpoint, or use memory_limit= in its place."
            )

    def _outcome(self, call: EagerCall, recorder: Recorder, kept: list[str], label: str) -> list[int]:
        """What the results, arguments and state are computed from."""
        arguments = call.arguments()
        for position, tensor in enumerate(dynamic.tensors_of(arguments)):
            recorder.label(tensor, (label, position))
        recorder.begin_call(label)
        results = call.run(arguments, recorder)
        state = Snapshot(*self._models).values
        return list(map(recorder.number_of, pytree.tree_leaves((results, arguments, [state.get(p) for p in kept]))))

    def _check_harmless(self, traced: _Traced) -> None:
        """A lazily filled table or a stored result may be left out: the model settles after one call, and no method
        then computes anything differently."""
        tensors, effects = self._tensors(), traced.effects
        kept = self._kept(tensors)
        moving = [tensors[path] for path in kept]
        if self.for_training and not traced.call.in_evaluation_mode:
            moving += filter(_is_trained, tensors.values())
        culprit = min(effects.others, key=lambda path: path.rpartition(".")[2].startswith("_"))
        for later in (other.call for other in self._traced):
            recorder = Recorder()
            try:
                with preserving(self._models, recorder):
                    expected = self._outcome(later, recorder, kept, "now")
                with preserving(self._models, recorder) as preserved:
                    for tensor in moving:
                        recorder.label(tensor, ("earlier", id(tensor)))
                    self._outcome(traced.call, recorder, kept, "earlier")
                    preserved.restore_tensors()
                    for tensor in moving:
                        recorder.label(tensor, None)
                    once = Snapshot(*self._models)
                    settled = dict(once.values)
                    once.substitute(lambda path, value: _for_next_call(path, value, tensors, kept, effects))
                    is_harmless = self._outcome(later, recorder, kept, "now") == expected
                    twice = Snapshot(*self._models).values if later is traced.call else settled
            except Exception as error:  # whatever the model raises
                self._refuse(traced.call, culprit, f"changes '{culprit}', and then fails in PyTorch: {error}")
            unsettled = [
                path
                for path in {**settled, **twice}
                if not is_same(_described(settled.get(path)), _described(twice.get(path)))
                and not (path in effects.varying and is_same(twice.get(path), once.values.get(path)))
            ]
            if unsettled:
                path = next((path for path in effects.others if path in unsettled), culprit)
                self._refuse(traced.call, path, f"changes '{path}' on every call, which a program cannot do")
            if not is_harmless:
                names = ", ".join(f"'{path}'" for path in dict.fromkeys([culprit, *effects.others[:4]]))
                what = f"changes {names}, and later calls of {later.name}() depend on it, which a program cannot keep"
                if self.first_call is None and not effects.varying:
                    raise _SettlesError(traced.call)
                self._refuse(traced.call, culprit, what)

    def _refuse(self, call: EagerCall, path: str, what: str, fix: str = _KEEP_IN_A_BUFFER) -> NoReturn:
        change = call.first_change(Snapshot(*self._models).probe(path))
        raise CaptureError(f"{call.name}() {what}.{advice(fix, change.line if change else Line())}")


def _is_trained(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad


def _for_next_call(path: str, value: Any, initial: dict[str, torch.Tensor], kept: list[str], effects: Effects) -> Any:
    """State starts afresh, and a number that varies is as if the earlier call had had other arguments."""
    if path in kept and path not in effects.others:
        return initial[path]
    if path in effects.varying and isinstance(value, int | float):
        return not value if isinstance(value, bool) else value + 1
    return value
