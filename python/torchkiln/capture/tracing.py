"""`torch.export`, set up so that it captures what the user meant."""

import contextlib
import inspect
import io
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.fx.experimental._config as shape_config
from torch.utils import _pytree as pytree

from torchkiln import _core, models
from torchkiln._stages import log
from torchkiln.capture import attributes, dynamic, size_of_one
from torchkiln.capture.diagnosis import explain
from torchkiln.capture.recurrent import whole_recurrent_layers
from torchkiln.capture.serialize import serialize
from torchkiln.capture.wrappers import WRAPPED
from torchkiln.errors import Error, InputError
from torchkiln.example import Method


def _own_copy(value: Any) -> Any:
    """One tensor given twice would otherwise be traced as a single input."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            raise InputError(f"An example input is on '{value.device}'. Move the model and its inputs to the CPU.")
        return value.detach().clone(memory_format=torch.contiguous_format)
    # A tokenizer's result is a mapping that torch.export does not know.
    return pytree.tree_map(_own_copy, dict(value)) if isinstance(value, Mapping) else value


def example_call(example: Method) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = () if example.args is None else example.args
    return tuple(args) if type(args) in (tuple, list) else (args,), dict(example.kwargs or {})


def positional_parameters(model: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@contextlib.contextmanager
def _quiet_failures() -> Iterator[None]:
    """A failing export prints its partial graph and logs tracebacks; Kiln's own error says what matters."""
    loggers = [logging.getLogger(name) for name in ("torch._subclasses.fake_tensor", "torch.fx.experimental.recording")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    printed = io.StringIO()
    try:
        with contextlib.redirect_stderr(printed):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
    sys.stderr.write(printed.getvalue())


@contextlib.contextmanager
def _returning_no_cache(model: Any, call: dynamic.Call) -> Iterator[None]:
    """By default a `transformers` model also returns a new KV cache, which is no tensor and which export refuses."""
    inner = getattr(model, WRAPPED, model)
    is_given_one = any(type(value).__name__.endswith("Cache") for value in (*call[0], *call[1].values()))
    modules = inner.modules() if models.is_transformer(inner) and not is_given_one else ()
    configs = [m.config for m in modules if models.is_transformer(m) and getattr(m.config, "use_cache", False)]
    try:
        for config in configs:
            config.use_cache = False
        yield
    finally:
        for config in configs:
            config.use_cache = True


def _export(model: Any, call: dynamic.Call, shapes: Any, assume_not_one: bool = False) -> Any:
    is_oblivious = shapes is not None and not assume_not_one
    with _quiet_failures(), whole_recurrent_layers(), shape_config.patch(backed_size_oblivious=is_oblivious):
        program, lost = attributes.export_with_attributes(
            model, lambda: torch.export.export(model, *call, dynamic_shapes=shapes, strict=False)
        )
    program.kiln_lost_assignments = lost
    return program


def _export_dynamic(model: Any, call: dynamic.Call, shapes: Any, axes: list[dynamic.DynamicAxis]) -> Any:
    try:
        outcome = _export(model, call, shapes)
    except Exception as error:  # raised below, unless the second way works
        outcome = error
    if axes:
        outcome = size_of_one.admitting_one(
            lambda resized, keep: _export(model, resized, shapes if keep else None, assume_not_one=True),
            outcome,
            call,
            axes,
        )
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _export_widest(model: Any, call: dynamic.Call, shapes: Any, axes: list[dynamic.DynamicAxis]) -> Any:
    try:
        return _export_dynamic(model, call, shapes, axes)
    except Exception as error:
        for narrower in dynamic.narrower_forms(shapes):
            log.info("Trying narrower sizes, after: %s", str(error).strip().partition("\n")[0])
            with contextlib.suppress(Exception):
                return _export_dynamic(model, call, narrower, dynamic.dynamic_axes(narrower, model, call))
        raise


def copied_call(example: Method) -> dynamic.Call:
    call: dynamic.Call = pytree.tree_map(_own_copy, example_call(example))
    return call


def trace(name: str, model: Any, example: Method) -> _core.ExportedMethod:
    # Under the caller's no_grad, the model's own no_grad regions would leave no mark.
    with torch.inference_mode(False), torch.enable_grad():
        call = copied_call(example)
        try:
            shapes = dynamic.resolve(example.dynamic_shapes, model, example_call(example), call)
            axes = dynamic.dynamic_axes(shapes, model, call)
            with _returning_no_cache(model, call):
                program = _export_widest(model, call, shapes, axes)
        except Error:
            raise
        except Exception as error:
            raise explain(name, error) from error
    attributes.warn_of_lost(name, program.kiln_lost_assignments)
    exported = serialize(name, program)
    exported.symbol_names = dynamic.symbol_names(program, call, axes)
    exported.positional_parameters = positional_parameters(model)
    return exported
