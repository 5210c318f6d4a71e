"""Opens and compiles the model that a command works on."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchkiln import compiler, models
from torchkiln._arrays import Array
from torchkiln._stages import Stages, log
from torchkiln.cli import inputs, model_options, terminal
from torchkiln.data import conversion, random_inputs
from torchkiln.data.calibration import Calibration
from torchkiln.data.preparation import Preparation
from torchkiln.example import Method
from torchkiln.models.named import SEEDED, NamedModel
from torchkiln.program import CompiledMethod, Program


@dataclass
class CompiledModel:
    program: Program
    # What --input gave, by input name.
    given: dict[str, Array]
    # These two are None for a file.
    named: NamedModel | None = None
    example: Method | None = None


def warn_if_seeded(name: str, metadata: Mapping[str, str]) -> None:
    if SEEDED.items() <= metadata.items():
        log.warning("%s has seeded random weights, not pretrained ones.", name)


def open_named(
    name: str, task: str | None = None, pretrained: bool = True, to_train: bool = False, precision: str = "fp32"
) -> NamedModel:
    stages = Stages()
    with terminal.working(f"Loading {name}"):
        named = models.open_model(name, task, pretrained, to_train, precision)
    stages.finished("load model")
    if named.summary:
        terminal.say(named.summary)
    warn_if_seeded(name, named.metadata)
    return named


def _open_file(options: argparse.Namespace, settings: dict[str, Any]) -> CompiledModel:
    model_options.refuse_for_captured(options.model, options, "shape", "task", "cache_length")
    with terminal.working(f"Compiling {options.model}"):
        program = compiler.compile(options.model, **settings)
    warn_if_seeded(options.model, program.metadata)
    if not getattr(options, "input", None) and not getattr(options, "text", None):
        return CompiledModel(program, {})
    specs = program.method(options.method).inputs
    given = inputs.read_inputs(options, Preparation(program.metadata, specs), [spec.name for spec in specs])
    return CompiledModel(program, conversion.converted_for(given, specs))


def open_for(options: argparse.Namespace) -> NamedModel:
    return open_named(options.model, options.task, not options.seeded, precision=options.precision)


def _compile_in_float32(options: argparse.Namespace, generates: bool, named: NamedModel | None) -> CompiledModel:
    settings = model_options.engine_settings(options) | {"dump": options.dump}
    models.check_seeded(options.model, options.seeded)
    if models.is_file(options.model):
        return _open_file(options, settings)
    named = named or open_for(options)
    from torchkiln.models import examples  # needs PyTorch, which a file does not

    how = Preparation(
        named.metadata, examples.inputs_to_prepare(named, options.method), named.preprocess, named.tokenizer
    )
    given = inputs.read_inputs(options, how, examples.parameters_of(named, options.method))
    example = examples.example_for(named, options.method, options.shape, given)
    with terminal.working(f"Compiling {options.model}"):
        more = named.methods_to_generate(options.cache_length) if generates or options.cache_length else {}
        metadata = {"source": options.model, **named.metadata}
        program = compiler.compile(
            named.module, methods={options.method: example, **more}, metadata=metadata, **settings
        )
    return CompiledModel(program, given, named, example)


def compile_model(
    options: argparse.Namespace, generates: bool = True, named: NamedModel | None = None
) -> CompiledModel:
    """A language model gets the methods for `generate` too, unless `generates` is false. `named` is it, if open."""
    model_options.check_precision(options)
    found = _compile_in_float32(options, generates, named)
    if options.precision != "fp32":
        batches, example = batches_for(found, options, found.program.method(options.method))
        with terminal.working(f"Reducing to {options.precision}"):
            found.program = found.program.with_precision(
                options.precision, batches, max_error=options.max_error, example=example, method=options.method
            )
    return found


def batches_for(found: CompiledModel, options: argparse.Namespace, method: CompiledMethod) -> tuple[Any, Method]:
    """What to calibrate on, if anything, and else to measure the error on."""
    named, batches = found.named, None
    if options.calibration:
        how = Preparation(named.metadata, method.inputs, named.preprocess, named.tokenizer) if named else None
        calibration = Calibration(found.program._core, method.signature, how, options.encoding)
        batches = list(calibration.batches(options.calibration))
    if found.example:
        return batches, found.example
    arrays = random_inputs.made_up_inputs(method, random_inputs.typical_sizes(method), np.random.default_rng(0))
    return batches, Method(*method.signature.unflatten(arrays))
