"""`torch.export`, set up so that it captures what the user meant."""

import contextlib
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch

from torchkiln import _core
from torchkiln._stages import log
from torchkiln._torch_internals import as_in_the_newest_release, pytree, shape_config
from torchkiln.capture import dynamic, packed, size_branches, size_conditions, size_copies, size_of_one, size_paths
from torchkiln.capture.assignments import Effects, Held, export_watched
from torchkiln.capture.audit import Audit
from torchkiln.capture.cumulative_norms import cumulative_averages
from torchkiln.capture.detectors import detector_stand_ins
from torchkiln.capture.diagnosis import explain, forget_own_frames
from torchkiln.capture.distributions import distribution_stand_ins
from torchkiln.capture.eager import EagerCall, own_copy, returning_no_cache
from torchkiln.capture.fake_quantizers import traceable_fake_quantizers
from torchkiln.capture.inner_gradients import DifferentiatesError, inner_gradients
from torchkiln.capture.layouts import recording_layouts
from torchkiln.capture.recurrent import whole_layers
from torchkiln.capture.same_padding import same_padding_stand_in
from torchkiln.capture.serialize import serialize
from torchkiln.capture.stand_ins import library_stand_ins
from torchkiln.capture.wrappers import WRAPPED
from torchkiln.errors import CaptureError, Error, InputError
from torchkiln.example import Method

_TALKATIVE = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.symbolic_shapes",
    "torch.export._trace",
)

_Path = tuple[Any, dynamic.Call]


def _own_copy(value: Any) -> Any:
    """One tensor given twice would otherwise be traced as a single input."""
    # A tokenizer's result is a mapping that torch.export does not know.
    return pytree.tree_map(_own_copy, dict(value)) if isinstance(value, Mapping) else own_copy(value)


def example_call(example: Method) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = () if example.args is None else example.args
    return tuple(args) if type(args) in (tuple, list) else (args,), dict(example.kwargs or {})


def positional_parameters(model: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@contextlib.contextmanager
def _quiet_failures() -> Iterator[None]:
    """A failing export prints its partial graph and logs tracebacks; Kiln's own error says what matters."""
    loggers = list(map(logging.getLogger, _TALKATIVE))
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with mock.patch("torch.export._trace.print", create=True), warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", r"The tensor attributes? (\S+\._flat_weights\[\d+\],? )+w"
            )  # only a cache
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@contextlib.contextmanager
def _stand_ins(model: Any, is_below_autograd: bool) -> Iterator[None]:
    with (
        contextlib.nullcontext() if is_below_autograd else whole_layers(),
        packed.packed_sequences(),
        cumulative_averages(model),
        distribution_stand_ins(),
        detector_stand_ins(),
        same_padding_stand_in(),
        library_stand_ins(model),
        traceable_fake_quantizers(model),
    ):
        yield


@dataclass
class _Exporter:
    """Traces one model as it is now."""

    model: Any
    held: Held
    for_training: bool
    # With a list, the model's own branches on sizes are left open, and those of every trace are added to it.
    decisions: list[Any] | None = None
    _is_below_autograd: bool = False
    _fixed: dict[tuple[Any, ...], Any] = field(default_factory=dict)

    def _export_once(self, call: dynamic.Call, shapes: Any, assume_not_one: bool) -> Any:
        is_oblivious = shapes is not None and not assume_not_one
        earlier = len(self.decisions or ())
        with (
            _quiet_failures(),
            as_in_the_newest_release(),
            _stand_ins(self.model, self._is_below_autograd),
            recording_layouts(),
            shape_config.patch(backed_size_oblivious=is_oblivious),
            size_branches.noting_comparisons(self.decisions) as comparisons,
        ):
            program, effects = export_watched(
                self.model,
                self.held,
                lambda wrapper: torch.export.export(wrapper, *call, dynamic_shapes=shapes, strict=False),
                lambda: inner_gradients(self._is_below_autograd, self.for_training),
            )
        packed.drop_unread(program)
        forget_own_frames(program)
        program.kiln_effects, program.kiln_comparisons = effects, comparisons
        program.kiln_decisions = (self.decisions or [])[earlier:]
        return program

    def _export(self, call: dynamic.Call, shapes: Any, assume_not_one: bool = False) -> Any:
        try:
            return self._export_once(call, shapes, assume_not_one)
        except DifferentiatesError:
            self._is_below_autograd = True
        return self._export_once(call, shapes, assume_not_one)

    def fixed(self, call: dynamic.Call) -> Any:
        """Traces each set of fixed sizes once."""
        shapes = tuple(tensor.shape for tensor in dynamic.tensors_of(call))
        if shapes not in self._fixed:
            self._fixed[shapes] = self._export(call, None)
        return self._fixed[shapes]

    def _dynamic(self, call: dynamic.Call, shapes: Any) -> Any:
        try:
            outcome = self._export(call, shapes)
        except Exception as error:  # raised below, unless the second way works
            outcome = error
        if axes := dynamic.dynamic_axes(shapes, self.model, call):
            outcome = size_of_one.admitting_one(
                lambda resized, keep: (
                    self._export(resized, shapes, assume_not_one=True) if keep else self.fixed(resized)
                ),
                outcome,
                call,
                axes,
            )
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _widest(self, call: dynamic.Call, shapes: Any) -> Any:
        try:
            return self._dynamic(call, shapes)
        except Exception as error:
            for narrower in dynamic.narrower_forms(shapes):
                log.info("Trying narrower sizes, after: %s", str(error).strip().partition("\n")[0])
                with contextlib.suppress(Exception):
                    return self._dynamic(call, narrower)
            raise

    def guarded(self, call: dynamic.Call, shapes: Any) -> Any:
        """A program that refuses the sizes on which the model would take other steps."""
        program = self._widest(call, shapes)
        branches = size_branches.SizeBranches(program, call, self.fixed)
        program.kiln_least_sizes = branches.least
        program._guards_code += branches.conditions
        program._guards_code += [size_conditions.as_code(t.node.shape_env, t.node.expr) for t in program.kiln_decisions]
        if dynamic.dynamic_axes(shapes, self.model, call):
            program._guards_code += size_copies.conditions(program)
        return program

    def is_general(self, program: Any, call: dynamic.Call) -> bool:
        """A branch that is left open does not tell tracing that a size is 1, which `squeeze` needs to know."""
        pairs = zip(dynamic.traced_inputs(program), dynamic.tensors_of(call), strict=True)
        sizes = (pair for node, tensor in pairs for pair in zip(node.meta["val"].shape, tensor.shape, strict=True))
        has_one = any(isinstance(size, torch.SymInt) and value == 1 for size, value in sizes)
        return not has_one or size_of_one.have_same_steps(program, self.fixed(call))


def _every_path(exporter: _Exporter, call: dynamic.Call, shapes: Any, is_trained: bool) -> list[_Path]:
    """A branch with only one side that can be captured keeps its guard, which narrows the sizes' ranges."""
    exporter.decisions = []

    def other(example: dynamic.Call, axes: Any) -> Any:
        with contextlib.suppress(Exception):  # whatever the model raises at these sizes, which are then refused
            path = exporter.guarded(example, axes.dynamic_shapes(exporter.model, *example))
            ours, theirs = program.kiln_effects, path.kiln_effects
            # An optimiser leaves a parameter with no gradient alone, which a gradient of zero would not.
            is_alike = (not is_trained or theirs.learning == ours.learning) and set(theirs.others) <= set(ours.others)
            return path if is_alike and exporter.is_general(path, example) else None
        return None

    try:
        program = exporter.guarded(call, shapes)
    except Exception:
        if not exporter.decisions:
            raise
    else:
        if not program.kiln_decisions:
            return [(program, call)]
        if exporter.is_general(program, call) and (others := size_paths.other_paths(program, call, other)):
            return [(program, call), *others]
    exporter.decisions = None
    return [(exporter.guarded(call, shapes), call)]


def copied_call(example: Method) -> dynamic.Call:
    call: dynamic.Call = pytree.tree_map(_own_copy, example_call(example))
    return call


def _traced(example: Method, audit: Audit, held: Held, call: EagerCall) -> tuple[list[_Path], Any]:
    """Each path's program and example, and the dynamic shapes."""
    model, exporter = call.model, _Exporter(call.model, held, audit.for_training)
    with torch.inference_mode(False), torch.set_grad_enabled(call.needs_gradients):
        try:
            shapes = dynamic.resolve(example.dynamic_shapes, model, example_call(example), call.example)
            with returning_no_cache(model, call.example):
                if not audit.every_path:
                    return [(exporter.guarded(call.example, shapes), call.example)], shapes
                is_trained = audit.for_training and not call.in_evaluation_mode
                return _every_path(exporter, call.example, shapes, is_trained), shapes
        except Error:
            raise
        except Exception as error:
            raise explain(call.name, error) from error


def _first_paths(example: Method, audit: Audit, call: EagerCall, later: Effects) -> tuple[list[Any], bool]:
    """The programs for before the model's first call, if that matters, and whether they make that call's changes."""
    if (first_call := audit.first_call) is None:
        return [], False
    held = audit.held_at_first(call.model)
    with first_call.taken(False):
        paths, _ = _traced(example, audit, held, call)
    initializes = first_call.is_begun_by(paths[0][0].kiln_effects)
    paths = [path for path in paths if first_call.is_begun_by(path[0].kiln_effects) == initializes]
    for program, other in paths:
        audit.add_first(replace(call, example=other), held, program.kiln_effects, later)
    return [program for program, _ in paths], initializes


def trace(
    name: str, model: Any, example: Method, audit: Audit, in_evaluation_mode: bool = False
) -> _core.ExportedMethod:
    for key, weight in (*model.named_parameters(), *model.named_buffers()):
        if not weight.is_cpu:
            key = key.replace(f"{WRAPPED}.", "")
            raise InputError(f"The weight '{key}' is on '{weight.device}'. Move the model and its inputs to the CPU.")
    # For training, the model's own no_grad regions must leave a mark, which they do not under another no_grad.
    with torch.inference_mode(False):
        call = EagerCall(name, model, copied_call(example), audit.for_training, in_evaluation_mode)
    try:
        paths, shapes = _traced(example, audit, audit.held(), call)
    except CaptureError as error:
        if call.needs_gradients or "require grad" not in str(error):
            raise
        call = replace(call, needs_gradients=True)  # the model takes a gradient, and counts on its caller to allow it
        paths, shapes = _traced(example, audit, audit.held(), call)
    programs = [program for program, _ in paths]
    exported = serialize(name, programs[0], programs[1:], *_first_paths(example, audit, call, programs[0].kiln_effects))
    exported.symbol_names = dynamic.symbol_names(
        programs[0], call.example, dynamic.dynamic_axes(shapes, model, call.example)
    )
    exported.positional_parameters = positional_parameters(model)
    audit.add(replace(call, other_examples=tuple(other for _, other in paths[1:])), [p.kiln_effects for p in programs])
    return exported
