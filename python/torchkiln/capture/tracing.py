"""`torch.export`, set up so that it captures what the user meant."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch

from torchkiln import _core
from torchkiln._stages import log
from torchkiln._torch_internals import pytree, shape_config
from torchkiln.capture import dynamic, size_branches, size_copies, size_of_one
from torchkiln.capture.assignments import export_watched
from torchkiln.capture.audit import Audit
from torchkiln.capture.diagnosis import explain, forget_own_frames
from torchkiln.capture.eager import EagerCall, own_copy, returning_no_cache
from torchkiln.capture.fake_quantizers import traceable_fake_quantizers
from torchkiln.capture.layouts import recording_layouts
from torchkiln.capture.recurrent import whole_recurrent_layers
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

_Fixed = Callable[[dynamic.Call], Any]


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
        with mock.patch("torch.export._trace.print", create=True):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _export(model: Any, audit: Audit, call: dynamic.Call, shapes: Any, assume_not_one: bool = False) -> Any:
    is_oblivious = shapes is not None and not assume_not_one
    with (
        _quiet_failures(),
        whole_recurrent_layers(),
        library_stand_ins(model),
        traceable_fake_quantizers(model),
        recording_layouts(),
        shape_config.patch(backed_size_oblivious=is_oblivious),
        size_branches.noting_comparisons() as comparisons,
    ):
        program, effects = export_watched(
            model, audit.state, lambda wrapper: torch.export.export(wrapper, *call, dynamic_shapes=shapes, strict=False)
        )
    program.kiln_effects, program.kiln_comparisons = effects, comparisons
    return program


def _fixed_exports(model: Any, audit: Audit) -> _Fixed:
    """Traces each set of fixed sizes once."""
    programs: dict[tuple[Any, ...], Any] = {}

    def export(call: dynamic.Call) -> Any:
        shapes = tuple(tensor.shape for tensor in dynamic.tensors_of(call))
        if shapes not in programs:
            programs[shapes] = _export(model, audit, call, None)
        return programs[shapes]

    return export


def _export_dynamic(
    model: Any, audit: Audit, call: dynamic.Call, shapes: Any, axes: list[dynamic.DynamicAxis], fixed: _Fixed
) -> Any:
    try:
        outcome = _export(model, audit, call, shapes)
    except Exception as error:  # raised below, unless the second way works
        outcome = error
    if axes:
        outcome = size_of_one.admitting_one(
            lambda resized, keep: (
                _export(model, audit, resized, shapes, assume_not_one=True) if keep else fixed(resized)
            ),
            outcome,
            call,
            axes,
        )
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _export_widest(
    model: Any, audit: Audit, call: dynamic.Call, shapes: Any, axes: list[dynamic.DynamicAxis], fixed: _Fixed
) -> Any:
    try:
        return _export_dynamic(model, audit, call, shapes, axes, fixed)
    except Exception as error:
        for narrower in dynamic.narrower_forms(shapes):
            log.info("Trying narrower sizes, after: %s", str(error).strip().partition("\n")[0])
            with contextlib.suppress(Exception):
                return _export_dynamic(model, audit, call, narrower, dynamic.dynamic_axes(narrower, model, call), fixed)
        raise


def copied_call(example: Method) -> dynamic.Call:
    call: dynamic.Call = pytree.tree_map(_own_copy, example_call(example))
    return call


def _traced(name: str, model: Any, example: Method, audit: Audit, with_gradients: bool) -> tuple[Any, ...]:
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        call = copied_call(example)
        try:
            shapes = dynamic.resolve(example.dynamic_shapes, model, example_call(example), call)
            axes = dynamic.dynamic_axes(shapes, model, call)
            with returning_no_cache(model, call):
                fixed = _fixed_exports(model, audit)
                program = _export_widest(model, audit, call, shapes, axes, fixed)
                branches = size_branches.SizeBranches(program, call, fixed)
            program._guards_code += branches.conditions + (size_copies.conditions(program) if axes else [])
        except Error:
            raise
        except Exception as error:
            raise explain(name, error) from error
    return program, call, axes, branches.least


def trace(
    name: str, model: Any, example: Method, audit: Audit, in_evaluation_mode: bool = False
) -> _core.ExportedMethod:
    for key, weight in (*model.named_parameters(), *model.named_buffers()):
        if not weight.is_cpu:
            key = key.replace(f"{WRAPPED}.", "")
            raise InputError(f"The weight '{key}' is on '{weight.device}'. Move the model and its inputs to the CPU.")
    # For training, the model's own no_grad regions must leave a mark, which they do not under another no_grad.
    with_gradients = audit.for_training
    try:
        program, call, axes, least = _traced(name, model, example, audit, with_gradients)
    except CaptureError as error:
        if with_gradients or "require grad" not in str(error):
            raise
        with_gradients = True  # the model takes a gradient, and counts on its caller to allow it
        program, call, axes, least = _traced(name, model, example, audit, with_gradients)
    forget_own_frames(program)
    exported = serialize(name, program, least)
    exported.symbol_names = dynamic.symbol_names(program, call, axes)
    exported.positional_parameters = positional_parameters(model)
    audit.add(EagerCall(name, model, call, with_gradients, in_evaluation_mode), program.kiln_effects)
    return exported
