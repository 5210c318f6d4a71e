"""Runs each method's example twice in PyTorch and in the program, and refuses a program that differs."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch

from torchkiln import _arrays, _core, _options, structure
from torchkiln._stages import log
from torchkiln.capture.audit import Capture
from torchkiln.capture.dynamic import tensors_of
from torchkiln.capture.eager import EagerCall, one_at_a_time
from torchkiln.capture.recorder import Recorder, preserving
from torchkiln.capture.snapshot import Snapshot
from torchkiln.capture.sync_batch_norm import sync_batch_norm_stand_in
from torchkiln.errors import CaptureError, Error
from torchkiln.signature import Signature
from torchkiln.verify.comparison import TOLERANCE, leaves_of, relative_error, tolerance_of
from torchkiln.verify.first_difference import first_difference_in
from torchkiln.verify.recorders import Perturbing, Remembering, Widening

_ROUNDS = ("first", "second")
# In roundings, with each size in both directions, so that one of the two flips a decision that is nearly a tie.
_PERTURBATIONS = (8, -8, 32, -32, 64, -64)
_MARGIN = 4
_BFLOAT16_PRODUCTS = 1e-2


@dataclass
class _Outcome:
    """Of one call. Values go by what to call them in an error."""

    values: dict[str, Any] = field(default_factory=dict)
    arbitrary: set[str] = field(default_factory=set)
    arbitrary_steps: list[int] | None = None


def _named(results: Sequence[Any], arguments: Any) -> dict[str, Any]:
    named = {f"result {i}" if len(results) > 1 else "the result": leaf for i, leaf in enumerate(results)}
    return named | {f"tensor argument {i}": tensor for i, tensor in enumerate(tensors_of(arguments))}


def _state_name(path: str) -> str:
    return f"the state '{path}'"


def _eager_outcomes(calls: Sequence[EagerCall], state: Sequence[str], recorder: Recorder) -> list[_Outcome]:
    """For each call of each round, up to the first that fails."""
    models = [call.model for call in calls]
    outcomes: list[_Outcome] = []
    with preserving(models, recorder):
        for round_name, call in _schedule(calls):
            arguments = call.arguments()
            for position, tensor in enumerate(tensors_of(arguments)):
                recorder.label(tensor, (call.name, position))
            recorder.begin_call(f"{round_name} {call.name}")
            try:
                results = list(leaves_of(call.run(arguments, recorder)))
            except Exception as error:  # whatever the model raises: a cache may hold only one such call
                log.info("PyTorch fails on the %s call of %s(): %r", round_name, call.name, error)
                break
            values = _named(results, arguments)
            held = Snapshot(*models).tensors if state else {}
            values |= {_state_name(path): held[path] for path in state if path in held}
            outcomes.append(
                _Outcome(
                    {name: v.detach().clone() if isinstance(v, torch.Tensor) else v for name, v in values.items()},
                    {name for name, value in values.items() if recorder.is_arbitrary(value)},
                    None if recorder.reads_data else recorder.arbitrary_steps,
                )
            )
    return outcomes


def _schedule(calls: Sequence[EagerCall]) -> list[tuple[str, EagerCall]]:
    return [(round_name, call) for round_name in _ROUNDS for call in calls]


def _leaf_trees(tree: structure.Tree) -> Iterator[structure.Tree]:
    if "items" not in tree:
        yield tree
    for item in tree.get("items", ()):
        yield from _leaf_trees(item)


def _program_values(program: _core.Program, spec: _core.MethodSpec, call: EagerCall) -> dict[str, Any]:
    signature, arguments = Signature(spec), call.arguments()
    arrays = signature.run(lambda inputs: program.run(spec.name, inputs), signature.flatten(*arguments))
    tensors = list(map(_arrays.to_torch, arrays))
    results = [structure.build(leaf, tensors) for leaf in _leaf_trees(json.loads(spec.structure)["result"])]
    return _named(results, arguments)


def _program_outcomes(program: _core.Program, calls: Sequence[EagerCall]) -> tuple[list[dict[str, Any]], list[str]]:
    """For each call of each round, up to the first that is refused; and the names of the state."""
    specs = {spec.name: spec for spec in program.methods()}
    outcomes: list[dict[str, Any]] = []
    state: dict[str, Any] = {}
    has_state = True
    try:
        for index, (_, call) in enumerate(_schedule(calls)):
            if not has_state and index >= len(calls):
                outcomes.append(outcomes[index - len(calls)])
                continue
            values = _program_values(program, specs[call.name], call)
            state = program.state_dict()
            paths = Snapshot(*(call.model for call in calls)).tensors if state else {}
            has_state, state = bool(state), {path: array for path, array in state.items() if path in paths}
            outcomes.append(values | {_state_name(path): _arrays.to_torch(array) for path, array in state.items()})
    except Error as error:  # the caller's own call will be refused in the same words
        log.info("The program refuses its example: %s", error)
    program.reset_state()
    return outcomes, list(state)


def _error(got: dict[str, Any], expected: dict[str, Any], name: str) -> float:
    if name not in got:
        return math.inf
    ours, theirs = got[name], expected[name]
    if isinstance(theirs, torch.Tensor) and theirs.is_complex() and not ours.is_complex():
        theirs = torch.view_as_real(theirs.resolve_conj())  # as state is kept
    return relative_error(ours, theirs)


def _refuse(round_name: str, call: EagerCall, what: str) -> NoReturn:
    raise CaptureError(
        f"On the {round_name} call with the example, {call.name}() differs from PyTorch's: {what}. "
        f"{first_difference_in(call, TOLERANCE)}\n  Fix: Look there for state outside the model, such as a global "
        "variable, and for code that acts differently while it is traced. verify=False skips this check."
    )


def _beyond_rounding(
    errors: dict[tuple[int, str], float], calls: Sequence[EagerCall], state: list[str], expected: list[_Outcome]
) -> dict[tuple[int, str], float]:
    """Leaves out the differences that PyTorch shows too when it rounds otherwise or breaks ties otherwise."""

    def spreads(recorder: Recorder) -> dict[tuple[int, str], float]:
        again = _eager_outcomes(calls, state, recorder)
        return {
            (i, name): math.inf if name in again[i].arbitrary else _error(again[i].values, expected[i].values, name)
            for i, name in errors
            if i < len(again)
        }

    # A model with state outside itself differs from run to run, which must not pass for the effect of rounding.
    if any(spread > TOLERANCE for spread in spreads(Recorder()).values()):
        return errors
    for recorder in (Widening(), *(Perturbing(size, abs(size)) for size in _PERTURBATIONS)):
        spread = spreads(recorder)
        errors = {place: error for place, error in errors.items() if error > _MARGIN * spread.get(place, 0)}
        if not errors:
            break
    return errors


def _replay(program: _core.Program, calls: Sequence[EagerCall]) -> None:
    with one_at_a_time, torch.inference_mode(False):
        with torch.random.fork_rng(devices=[]):  # a program with no seed draws one
            got, state = _program_outcomes(program, calls)
        expected, schedule = _eager_outcomes(calls, state, Remembering()), _schedule(calls)
        if len(expected) < min(len(got), len(calls)):
            log.warning("%s() could not be verified, as PyTorch fails on its example.", calls[len(expected)].name)
        # Where bfloat16 products are the fastest, groups of integer weights are widened to that.
        least = _BFLOAT16_PRODUCTS if _core.precision_of(program).startswith("int") and _core.has_bf16_products() else 0
        errors = {
            (index, name): error
            for index, (ours, theirs) in enumerate(zip(got, expected, strict=False))
            for name, value in theirs.values.items()
            if name not in theirs.arbitrary
            and (error := _error(ours, theirs.values, name)) > max(tolerance_of(value), least)
        }
        for (index, name), error in (_beyond_rounding(errors, calls, state, expected) if errors else {}).items():
            how = f"by {error:.2g} of its largest value" if math.isfinite(error) else "in values, shape or dtype"
            _refuse(*schedule[index], f"{name} is off {how}")
        for call, first, second in zip(calls, expected, expected[len(calls) :], strict=False):
            steps = first.arbitrary_steps, second.arbitrary_steps
            if None not in steps and steps[0] != steps[1]:
                _refuse(_ROUNDS[1], call, "PyTorch takes other steps than on the first")


def replay(program: _core.Program, calls: Sequence[EagerCall]) -> None:
    """Leaves the program, the model and the generators as they were. Values from random numbers are not compared."""
    _replay(program, calls)
    for call in calls:
        for example in call.other_examples:
            _replay(program, [replace(call, example=example)])


def replay_model(model: _core.Model, calls: Sequence[EagerCall]) -> None:
    """Replays the forward pass of a model that is bound for a trainer or a file, over the weights where they lie."""
    options = _options.run_options(None, winograd=False, low_memory=True)
    replay(model.for_inference(_core.CompileOptions(options)).to_program(options), calls)


@sync_batch_norm_stand_in()
def replay_training(captured: Capture) -> None:
    """`evaluate` is `predict` with the loss of `step`, so it adds nothing."""
    calls = [call for call in captured.calls if call.name != "evaluate"]
    options = _core.CompileOptions(_options.run_options(None, winograd=False))
    replay_model(_core.Model.from_methods(captured[: len(calls)], options), calls)
