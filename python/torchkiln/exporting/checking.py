"""`check=True`: runs a written file in its own runtime, against PyTorch."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchkiln import _arrays, _core, _options, models
from torchkiln._arrays import Array
from torchkiln.data import random_inputs
from torchkiln.errors import BackendError, Error
from torchkiln.exporting import targets
from torchkiln.exporting.native import EngineRunner
from torchkiln.exporting.source import Source
from torchkiln.exporting.written import ExportedFile
from torchkiln.program import CompiledMethod, Program
from torchkiln.training.optimizers import Optimizer
from torchkiln.verify.arrays import as_numpy, largest_error, leaves_of, rms_error, tolerance_of
from torchkiln.verify.calls import call_with, calls_for, copy_of

_GRADIENT_TOLERANCE = 1e-3
# Rounding can flip the choice that one of these makes, which moves some gradients by a percent or two.
_CHOOSING = {"clamp", "maximum", "minimum", "max", "min", "max_pool", "where"}
_CHOOSING_TOLERANCE = 5e-2
# How far it did is measured: the judge runs again with every number moved by this share, some ten times a layer's
# rounding, both ways. A file may differ by a few times what the judge then does.
_NUDGE = 1e-5
_NUDGES = ((0, 1), (0, -1), (1, 1), (1, -1))  # seed and direction
_SPREAD_FACTOR = 3
# Of a step: a runtime's own arithmetic rounds about this share of a reduced model's activations the other way.
_ROUNDING_NUDGE = 0.01

_CACHE_METHODS = {"encode", "decode", "decode_step", "arrange", "cached_tokens"}

_Calls = Sequence[tuple[CompiledMethod, str, list[Array]]]


@dataclass
class Outcome:
    """Of one call: its results and then its inputs, and by parameter either the gradient or the update."""

    tensors: list[Array]
    changes: dict[str, Array] = field(default_factory=dict)


def _differences(after: Mapping[str, Array], before: Mapping[str, Array]) -> dict[str, Array]:
    return {name: _arrays.to_numpy(after[name]) - _arrays.to_numpy(value) for name, value in before.items()}


class _Nudge:
    def __init__(self, seed: int, direction: int) -> None:
        self._generator = np.random.default_rng(seed)
        self._direction = direction

    def __call__(self, array: Array) -> Array:
        if array.dtype.kind != "f":
            return array
        share = self._direction * max(_NUDGE, float(np.finfo(array.dtype).eps))
        signs = self._generator.integers(0, 2, array.shape, np.int8) * 2 - 1
        return np.asarray(array * (1 + share * signs.astype(array.dtype)), array.dtype)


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
        call = call_with(lambda *args, **kwargs: method.signature.call(run, args, kwargs), method, arrays, False)
        tensors = list(leaves_of(call()))
        named = list(zip(spec.outputs, flat, strict=True))[len(flat) - spec.gradient_count :]
        gradients = {output.name: _arrays.to_numpy(value) for output, value in named}
        return Outcome(tensors, gradients | _differences(self._weights(), before))


class _InPyTorch:
    """On copies of the model, the loss and the optimiser."""

    def __init__(self, source: Source, nudge: _Nudge | None) -> None:
        import torch

        model, training = source.original, source.training
        if isinstance(model, torch.export.ExportedProgram):
            model = model.module()
        model, training = copy_of(model, training)
        if nudge:
            for parameter in model.parameters():
                parameter.data.copy_(torch.from_numpy(nudge(as_numpy(parameter))))
        self._module, self._training = model, training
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
        return {name: as_numpy(value).copy() for name, value in self._parameters.items() if value.requires_grad}

    def __call__(self, method: CompiledMethod, arrays: Sequence[Array]) -> Outcome:
        import torch

        from torchkiln._torch_internals import pytree
        from torchkiln.capture.eager import returning_no_cache

        def function(*args: Any, **kwargs: Any) -> Any:
            with returning_no_cache(self._module, (args, kwargs)):
                return (self._model if method.name == "forward" else getattr(self._model, method.name))(*args, **kwargs)

        with torch.set_grad_enabled(self._training is not None):
            results = call_with(function, method, arrays, True)()
        tensors = [leaf.copy() for leaf in leaves_of(results)]
        if not self._training:
            return Outcome(tensors)
        self._model.zero_grad()
        pytree.tree_leaves(results)[0].backward()
        if self._optimizer is None:
            gradients = {name: value.grad for name, value in self._parameters.items() if value.grad is not None}
            return Outcome(tensors, {name: as_numpy(value) for name, value in gradients.items()})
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
    example = source.example_for(method.name)
    if example is None:
        return random_inputs.made_up_inputs(method, random_inputs.typical_sizes(method), np.random.default_rng(0))
    args = () if example.args is None else example.args
    tensors = method.signature.flatten(args if type(args) in (tuple, list) else (args,), example.kwargs or {})
    return [as_numpy(tensor) for tensor in tensors]


def _why_not_pytorch(source: Source, program: Program, path_suffix: str) -> str | None:
    """The reason that Kiln's engine must be the judge, if there is one."""
    if any("random" in method.signature.operators for method in program.methods.values()):
        if not targets.target_for(path_suffix).DRAWS_AS_KILN:
            raise Error(f"A {path_suffix} file that draws random numbers cannot be checked. Turn dropout off.")
        return "which draws the same random numbers"
    if isinstance(source.original, Program | Mapping) or models.is_file(source.original):
        return "as there is no PyTorch module"
    if source.training and source.training.loss and not source.is_module:
        return "as the loss was added after capture"
    return None


def _errors(got: Outcome, expected: Outcome, changes: str | None) -> dict[str, float]:
    errors = {"result": largest_error(got.tensors, expected.tensors)}
    return errors | ({changes: _change_error(got.changes, expected.changes)} if changes else {})


def _spreads(new_judge: Callable[[_Nudge | None], Any], calls: _Calls, changes: str | None) -> list[dict[str, float]]:
    """For each call, how far the judge's own answers move when it is nudged."""
    spreads: list[dict[str, float]] = [{} for _ in calls]
    for nudge in itertools.starmap(_Nudge, _NUDGES):
        judge, twin = new_judge(None), new_judge(nudge)
        for (method, _, arrays), spread in zip(calls, spreads, strict=True):
            errors = _errors(twin(method, list(map(nudge, arrays))), judge(method, arrays), changes)
            spread |= {what: max(error, spread.get(what, 0)) for what, error in errors.items()}
    return spreads


def _bounds(method: CompiledMethod, what: str, has_stepped: bool) -> tuple[float, float]:
    """The tolerance, and the most that the judge's own spread can raise it to."""
    exact = tolerance_of(method)
    # Adam turns noise into whole steps, so the weights, and then the results, drift apart.
    if what == "result":
        return exact, _CHOOSING_TOLERANCE if has_stepped else exact
    tight = max(exact, _GRADIENT_TOLERANCE)
    may_flip = what == "update" or _CHOOSING & set(method.signature.operators)
    return tight, _CHOOSING_TOLERANCE if may_flip else tight


def _cache_methods(program: Program) -> set[str]:
    return _CACHE_METHODS & program.methods.keys() if "cached_tokens" in program.methods else set()


def _decoding_calls(program: Program) -> _Calls:
    """A prompt and a step. Random positions would only be refused."""
    methods, calls, encoded = program.methods, [], []
    if encode := methods.get("encode"):
        arrays = random_inputs.made_up_inputs(encode, random_inputs.typical_sizes(encode), np.random.default_rng(0))
        encoded = [np.array(result) for result in program._core.run("encode", arrays)]
        calls.append((encode, "random inputs", arrays))
    calls.append((methods["decode"], "a prompt", [np.array([[3, 1, 2]]), np.array(0), *encoded]))
    calls.append(
        (methods.get("decode_step", methods["decode"]), "one more token", [np.array([[4]]), np.array(3), *encoded])
    )
    return [*calls, (methods["cached_tokens"], "those tokens", [])]


def _calls(source: Source, program: Program, count: int | None = None) -> _Calls:
    cached = _cache_methods(program)
    calls = [
        (method, label, arrays)
        for method in program.methods.values()
        if method.name not in cached
        for label, arrays in itertools.islice(
            calls_for(method, _first_inputs(source, method), 2 if source.training else 3), count
        )
    ]
    return [*calls, *_decoding_calls(program)] if cached else calls


def _on_engine(model: _core.Model, updates: bool = False) -> _InRuntime:
    engine = model.to_program(_options.run_options(None, False))
    return _InRuntime(EngineRunner(engine), engine.methods(), updates)


def _check_reduced(source: Source, program: Program, written: ExportedFile, runner: targets.Runner) -> str:
    """One rounding that goes the other way changes many after it, so twins of the graph measure what is to be borne."""
    calls = _calls(source, program)

    def results_of(judge: _InRuntime, which: _Calls = calls) -> list[list[Array]]:
        return [judge(method, arrays).tensors for method, _, arrays in which]

    def graph(nudge: float) -> _InRuntime:
        kind = targets.FORMATS.get(written.path.suffix.lower())
        return _on_engine(source.model if kind is None else _core.as_exported(source.model, kind, nudge))

    got, expected = results_of(_InRuntime(runner, written.methods, False)), results_of(graph(0))
    errors = list(map(rms_error, got, expected))
    tolerances = {method.name: tolerance_of(method) for method in program.methods.values()}
    for nudge in (_ROUNDING_NUDGE, -_ROUNDING_NUDGE):
        if all(error <= tolerances[method.name] for (method, _, _), error in zip(calls, errors, strict=True)):
            break
        for (method, _, _), spread in zip(calls, map(rms_error, results_of(graph(nudge)), expected), strict=True):
            if math.isfinite(spread):
                tolerances[method.name] = max(tolerances[method.name], _SPREAD_FACTOR * spread)
    for (method, label, _), error in zip(calls, errors, strict=True):
        if not error <= tolerances[method.name]:
            raise BackendError(
                f"'{written.path}' is wrong: with {label}, the result of {method.name}() differs from its reduced "
                f"graph on Kiln's engine by {error:.2g} (root mean square), past {tolerances[method.name]:.2g}."
            )
    verdict = f"matches its reduced graph on Kiln's engine on {len(calls)} calls; largest error {max(errors):.1e}"
    if _core.is_reduced(source.unreduced):
        return f"{verdict}; there is no float32 model to compare with"
    distance = rms_error(got[0], results_of(_on_engine(source.unreduced), calls[:1])[0])
    return f"{verdict}; {distance:.2%} from float32 on the first (root mean squares)"


def check_file(source: Source, written: ExportedFile, **runner_options: Any) -> str:
    """Says what matched, or raises BackendError."""
    program = Program(source.model.to_program(_options.run_options(None, False)))
    has_optimizer = source.training is not None and source.training.optimizer is not None
    is_checkpoint = source.training is not None and written.path.suffix.lower() == ".kiln"
    changes = "update" if has_optimizer else "gradient" if source.training and not is_checkpoint else None
    reason = _why_not_pytorch(source, program, written.path.suffix)
    if _core.is_reduced(source.model) and not source.training:
        return _check_reduced(source, program, written, written.load(**runner_options).runner)
    judge_name = f"Kiln's engine ({reason})" if reason else "PyTorch"

    def new_judge(nudge: _Nudge | None) -> Any:
        if reason:
            return _on_engine(source.model, has_optimizer)
        eager, cached = _InPyTorch(source, nudge), _cache_methods(program)
        engine = functools.cache(lambda: _on_engine(source.model))  # the module has no such methods
        return lambda method, arrays: (engine() if method.name in cached else eager)(method, arrays)

    calls = _calls(source, program, 1 if is_checkpoint and not has_optimizer else None)
    spreads = functools.cache(lambda: _spreads(new_judge, calls, changes))
    ours, judge = _InRuntime(written.load(**runner_options).runner, written.methods, has_optimizer), new_judge(None)
    worst = 0.0
    for index, (method, label, arrays) in enumerate(calls):
        got = ours(method, arrays)
        try:
            expected = judge(method, arrays)
        except (RuntimeError, ValueError, IndexError, AssertionError) as failure:
            raise Error(f"With {label}, the file gives a result but PyTorch fails: {failure}") from failure
        # The engine's weights cannot be nudged, so with integer inputs alone its spread is unknown.
        has_spread = not reason or any(array.dtype.kind == "f" for array in arrays)
        for what, error in _errors(got, expected, changes).items():
            tolerance, most = _bounds(method, what, has_optimizer and index > 0)
            if tolerance < error <= most:
                tolerance = max(tolerance, _SPREAD_FACTOR * spreads()[index][what]) if has_spread else most
            if not error <= tolerance:
                raise BackendError(
                    f"'{written.path}' is wrong: with {label}, the {what} of {method.name}() differs from "
                    f"{judge_name} by {error:.2g} of its size, past {tolerance:.2g}."
                )
            worst = max(worst, error)
    return f"matches {judge_name} on {len(calls)} calls; largest error {worst:.1e}"
