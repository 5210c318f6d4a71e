"""Captures a model's forward pass in training mode and in evaluation mode."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchkiln import _core
from torchkiln._stages import log
from torchkiln.capture import dynamic
from torchkiln.capture.audit import Audit, Capture
from torchkiln.capture.custom_backward import refusing_custom_backward
from torchkiln.capture.fake_quantizers import ranges_fixed, size_observers
from torchkiln.capture.recorder import Recorder, preserving
from torchkiln.capture.sync_batch_norm import sync_batch_norm_stand_in
from torchkiln.capture.tracing import copied_call, example_call, positional_parameters, trace
from torchkiln.capture.wrappers import MethodOf, WithLoss
from torchkiln.errors import CaptureError, InputError
from torchkiln.example import Method


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """A model may override `train` to change more than its flags."""
    recorder = Recorder()
    with ranges_fixed(model), preserving([model], recorder):
        with recorder:
            model.eval()
        if recorder.has_written:
            raise CaptureError("its weights are not the same: eval() changes them in place.")
        yield


def _with_dynamic_batch(model: Any, example: Method) -> Method:
    """A data set's last batch is smaller, so the leading size that the first tensor has may vary wherever it occurs."""
    call = copied_call(example)
    batch = next((tensor.shape[:1] for tensor in dynamic.tensors_of(call) if tensor.dim() > 0), None)
    return Method(*call, dynamic.automatic(model, call, lambda tensor: [0] if tensor.shape[:1] == batch else []))


def _trace_any_batch(name: str, model: Any, example: Method, audit: Audit) -> _core.ExportedMethod:
    traced = functools.partial(trace, name, model, audit=audit, in_evaluation_mode=name != "step")
    if example.dynamic_shapes is not None:
        return traced(example)
    try:
        widened = _with_dynamic_batch(model, example)
    except (TypeError, ValueError):  # the arguments do not fit, which the plain trace explains
        return traced(example)
    try:
        return traced(widened)
    except CaptureError:
        exported = traced(example)
    log.warning(
        "The model could not be captured with a dynamic batch, so %s() takes only the example's batch size.", name
    )
    return exported


def _without_target(model: Any, wrapper: Any, example: Method) -> Method:
    """The example for the model itself. Its dynamic shapes go by the model's parameters, not the wrapper's."""
    args, kwargs = example_call(example)
    shapes = example.dynamic_shapes
    if not isinstance(shapes, Mapping | tuple | list):
        return Method(args[:-1], kwargs, shapes)
    names = list(inspect.signature(wrapper.forward).bind(*args, **kwargs).arguments)
    specs = dict(shapes) if isinstance(shapes, Mapping) else dict(zip(names, shapes, strict=False))
    by_position = [specs.pop(name, None) for name in positional_parameters(wrapper)][:-1]
    rest = {name: specs.get(name) for name in kwargs}
    return Method(args[:-1], kwargs, dict(inspect.signature(model.forward).bind(*by_position, **rest).arguments))


@sync_batch_norm_stand_in()
def capture_training(
    model: Any, example: Method, loss: Any, summarize: Any = None, prediction: Method | None = None
) -> Capture:
    """`prediction` is the example for `predict`, for a model that can do without the step's labels."""
    args, _ = example_call(example)
    if example.args is None and example.kwargs is None:
        raise InputError(
            "Training an nn.Module needs example inputs, as in compile_training(model, (x, label), loss=...)."
        )
    if loss is not None and not (callable(loss) and args):
        raise InputError(
            "loss= must be a function of the model's result and a target, which is the last positional example."
        )
    if not any(module.training for module in model.modules()):
        log.warning("The model is in evaluation mode and will train in it, with no dropout and with BatchNorm frozen.")
    wrapper = MethodOf(model, "forward") if loss is None else WithLoss(model, loss, len(args) - 1, summarize)
    if loss is None and summarize:
        wrapper.register_forward_hook(lambda module, arguments, results: summarize(results), prepend=True)
    size_observers(wrapper, copied_call(example))
    failures: list[CaptureError] = []

    def capture(audit: Audit) -> list[_core.ExportedMethod]:
        with refusing_custom_backward(wrapper, model):
            methods = [_trace_any_batch("step", wrapper, example, audit)]
        try:
            with _evaluating(wrapper):
                own_example = prediction or (example if loss is None else _without_target(model, wrapper, example))
                methods.append(_trace_any_batch("predict", model, own_example, audit))
                methods.append(
                    methods[-1].renamed("evaluate")
                    if loss is None and summarize is None and prediction is None
                    else _trace_any_batch("evaluate", wrapper, example, audit)
                )
        except CaptureError as error:
            failures.append(error)
        return methods

    captured = Audit(for_training=True, every_path=True).run(capture)
    if failures:
        log.warning("The trainer can step but not evaluate, because in evaluation mode %s", failures[0])
    return captured


def parameter_names(model: Any, loss: Any) -> dict[int, str]:
    """By the identity of each parameter object."""
    named = list(
        model.state_dict.items() if isinstance(model, torch.export.ExportedProgram) else model.named_parameters()
    )
    if isinstance(loss, torch.nn.Module):
        named += loss.named_parameters("kiln_loss")
    return {id(parameter): name for name, parameter in reversed(named)}
