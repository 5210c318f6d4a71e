"""`check=True`: runs a written file in its own runtime, against PyTorch."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchkiln import _arrays, _core, _options, models
from torchkiln._arrays import Array
from torchkiln.cli import check, inputs
from torchkiln.errors import BackendError, Error
from torchkiln.example import Method
from torchkiln.exporting import targets
from torchkiln.exporting.native import EngineRunner
from torchkiln.exporting.source import Source
from torchkiln.exporting.written import ExportedFile
from torchkiln.program import CompiledMethod, Program
from torchkiln.training.optimizers import Optimizer

_GRADIENT_TOLERANCE = 1e-3
# Rounding can flip the choice that one of these makes, which moves some gradients by a percent or two.
_CHOOSING = {"clamp", "maximum", "minimum", "max", "min", "max_pool", "where"}
_CHOOSING_TOLERANCE = 5e-2


@dataclass
class Outcome:
    """Of one call: its results and then its inputs, and by parameter either the gradient or the update."""

    tensors: list[Array]
    changes: dict[str, Array] = field(default_factory=dict)


def _differences(after: Mapping[str, Array], before: Mapping[str, Array]) -> dict[str, Array]:
    return {name: _arrays.to_numpy(after[name]) - _arrays.to_numpy(value) for name, value in before.items()}


class _InRuntime:
    def __init__(self, runner: targets.Runner, specs: Sequence[_core.MethodSpec], updates: bool) -> None:
        self._runner = runner
        self._specs = {spec.name: spec for spec in specs}
        self._updates = updates

    def _weights(self) -> dict[str, Array]:
        state = self._runner.state() if self._updates else {}
        return {name: value for name, value in state.items() if not name.startswith("kiln:") and value.dtype != bool}

    def __call__(self, method: CompiledMethod, arrays: Sequence[Array]) -> Outcome:
        spec, flat = self._specs.get(method.name) or self._specs["step"], []

        def run(dense: list[Array]) -> list[Array]:
            flat.extend(self._runner.run(spec.name, dense))
            return flat

        before = self._weights()
        call = check.call_with(lambda *args, **kwargs: method.signature.call(run, args, kwargs), method, arrays, False)
        tensors = list(check.leaves_of(call()))
        named = list(zip(spec.outputs, flat, strict=True))[len(flat) - spec.gradient_count :]
        gradients = {output.name: _arrays.to_numpy(value) for output, value in named}
        return Outcome(tensors, gradients | _differences(self._weights(), before))


class _InPyTorch:
    """On copies of the model, the loss and the optimiser."""

    def __init__(self, source: Source) -> None:
        import torch

        model, training = source.original, source.training
        if isinstance(model, torch.export.ExportedProgram):
            model = model.module()
        model, training = copy.deepcopy((model, training))
        self._training = training
        self._model = source.step_of(model, training.loss) if training and training.loss else model
        self._parameters = dict(model.named_parameters(remove_duplicate=False)) if training else {}
        loss: Any = training and training.loss
        if isinstance(loss, torch.nn.Module):
            self._parameters |= loss.named_parameters("kiln_loss")
        self._optimizer: Any = training.optimizer if training else None
        if isinstance(plain := self._optimizer, Optimizer):
            kind = {"sgd": functools.partial(torch.optim.SGD, momentum=plain.momentum), "adam": torch.optim.Adam}
            create = kind.get(plain.kind, torch.optim.AdamW)
            self._optimizer = create(self._model.parameters(), lr=plain.lr, weight_decay=plain.weight_decay)

    def _weights(self) -> dict[str, Array]:
        return {name: check.as_numpy(value).copy() for name, value in self._parameters.items() if value.requires_grad}

    def __call__(self, method: CompiledMethod, arrays: Sequence[Array]) -> Outcome:
        import torch
        from torch.utils._pytree import tree_leaves

        function = self._model if method.name == "forward" else getattr(self._model, method.name)
        with torch.set_grad_enabled(self._training is not None):
            results = check.call_with(function, method, arrays, True)()
        tensors = [leaf.copy() for leaf in check.leaves_of(results)]
        if not self._training:
            return Outcome(tensors)
        self._model.zero_grad()
        tree_leaves(results)[0].backward()
        if self._optimizer is None:
            gradients = {name: value.grad for name, value in self._parameters.items() if value.grad is not None}
            return Outcome(tensors, {name: check.as_numpy(value) for name, value in gradients.items()})
        before = self._weights()
        if self._training.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._training.max_grad_norm)
        self._optimizer.step()
        return Outcome(tensors, _differences(self._weights(), before))


def _change_error(got: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """Over all parameters at once, since a gradient that is zero in theory is only noise. Of the expected norm."""
    difference = norm = 0.0
    for name, wanted in expected.items():
        # A tied parameter is in the file under only one of its names.
        if name in got or not any(np.array_equal(wanted, expected[other]) for other in got if other in expected):
            difference += float(np.square(got.get(name, 0) - wanted, dtype=np.float64).sum())
            norm += float(np.square(wanted, dtype=np.float64).sum())
    return float(np.sqrt(difference / (norm or 1)))


def _first_inputs(source: Source, method: CompiledMethod) -> list[Array]:
    example = (source.methods or {}).get(method.name, source.example)
    example = example if isinstance(example, Method) else Method(example)
    if example.args is None and example.kwargs is None and not (source.training and source.training.loss):
        example = Method(*getattr(source.original, "example_inputs", None) or (None,))
    if example.args is None and example.kwargs is None:
        return inputs.made_up_inputs(method, inputs.typical_sizes(method), np.random.default_rng(0))
    args = () if example.args is None else example.args
    tensors = method.signature.flatten(args if type(args) in (tuple, list) else (args,), example.kwargs or {})
    return [check.as_numpy(tensor) for tensor in tensors]


def _judge(source: Source, program: Program, path_suffix: str, updates: bool) -> tuple[str, Any]:
    model = source.original
    if any("random" in method.signature.operators for method in program.methods.values()):
        if not targets.target_for(path_suffix).DRAWS_AS_KILN:
            raise Error(f"A {path_suffix} file that draws random numbers cannot be checked. Turn dropout off.")
        reason = "which draws the same random numbers"
    elif isinstance(model, Program | Mapping) or models.is_file(model):
        reason = "as there is no PyTorch module"
    elif source.training and source.training.loss and not source.is_module:
        reason = "as the loss was added after capture"
    else:
        return "PyTorch", None
    return f"Kiln's engine ({reason})", _InRuntime(EngineRunner(program._core), program._core.methods(), updates)


def check_file(source: Source, written: ExportedFile, **runner_options: Any) -> str:
    """Says what matched, or raises BackendError."""
    program = Program(source.model.to_program(_options.run_options(None, False)))
    has_optimizer = source.training is not None and source.training.optimizer is not None
    is_checkpoint = source.training is not None and written.path.suffix.lower() == ".kiln"
    judge_name, judge = _judge(source, program, written.path.suffix, has_optimizer)
    judge = judge or _InPyTorch(source)
    worst, count = 0.0, 0
    ours = _InRuntime(written.load(**runner_options).runner, written.methods, has_optimizer)
    for method in program.methods.values():
        calls = list(check.calls_for(method, _first_inputs(source, method), 2 if source.training else 3))
        for label, arrays in calls[:1] if is_checkpoint and not has_optimizer else calls:
            got = ours(method, arrays)
            try:
                expected = judge(method, arrays)
            except (RuntimeError, ValueError, IndexError, AssertionError) as failure:
                raise Error(f"With {label}, the file gives a result but PyTorch fails: {failure}") from failure
            loose = _CHOOSING_TOLERANCE if _CHOOSING & set(method.signature.operators) else _GRADIENT_TOLERANCE
            exact = check.tolerance_of(method)
            loose = max(loose, exact)
            errors = [("result", check.largest_error(got.tensors, expected.tensors), exact)]
            if has_optimizer:
                # Adam turns noise into whole steps, so the weights, and then the results, drift apart.
                errors = [("result", errors[0][1], _CHOOSING_TOLERANCE if count else exact)]
                errors.append(("update", _change_error(got.changes, expected.changes), _CHOOSING_TOLERANCE))
            elif source.training and not is_checkpoint:
                errors.append(("gradient", _change_error(got.changes, expected.changes), loose))
            for what, error, tolerance in errors:
                if not error <= tolerance:
                    raise BackendError(
                        f"'{written.path}' is wrong: with {label}, the {what} of {method.name}() differs from "
                        f"{judge_name} by {error:.2g} of its size, past {tolerance:g}."
                    )
                worst = max(worst, error)
            count += 1
    return f"matches {judge_name} on {count} calls; largest error {worst:.1e}"
