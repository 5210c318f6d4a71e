"""The model that a command works on, and the options that say how to compile it."""

import argparse
import codecs
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchkiln import compiler, models
from torchkiln._arrays import Array
from torchkiln._stages import Stages, log
from torchkiln.cli import inputs, terminal
from torchkiln.cli.shapes import parse_shape
from torchkiln.data import conversion, random_inputs
from torchkiln.data.calibration import Calibration
from torchkiln.data.preparation import Preparation
from torchkiln.errors import InputError
from torchkiln.example import Method
from torchkiln.models.named import SEEDED, NamedModel
from torchkiln.precision import PRECISIONS
from torchkiln.program import CompiledMethod, Program


@dataclass
class CompiledModel:
    program: Program
    # What --input gave, by input name.
    given: dict[str, Array]
    # These two are None for a file.
    named: NamedModel | None = None
    example: Method | None = None


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        raise argparse.ArgumentTypeError(f"'{name}' is no encoding, as cp1251, shift_jis and gb18030 are") from None


def add_seeded_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seeded", action="store_true", help="give a torchvision:, timm: or hf: model seeded random weights"
    )


def add_cache_and_precision_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache-length",
        type=int,
        metavar="N",
        help="the tokens that an hf: language model's KV cache holds (default: 2048, or the model's limit)",
    )
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="of the weights (default: fp32)")
    parser.add_argument(
        "--calibration",
        action="extend",
        nargs="+",
        default=[],
        type=Path,
        metavar="PATH",
        help="for int8 or int4: tensor files, pictures, sounds, text with a sample on each line, or folders of them",
    )
    parser.add_argument(
        "--encoding", type=_encoding, metavar="NAME", help="of text files (default: Unicode, or else Windows-1252)"
    )
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="E",
        help="keep the most sensitive layers wider until the relative error on held-out --calibration is within E",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a .pt2 or .kiln file, torchvision:NAME, timm:NAME, hf:OWNER/NAME[@REVISION], or file.py:Class",
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=parse_shape,
        metavar="[NAME=]SIZES[:DTYPE]",
        help="set an input, as in x=batch:1..64,3,224,224:float32",
    )
    parser.add_argument(
        "--task", metavar="NAME", help="for an hf: model, such as fill-mask (default: as its configuration says)"
    )
    add_seeded_argument(parser)
    add_cache_and_precision_arguments(parser)
    parser.add_argument("--method", default="forward", metavar="NAME", help="the method to use (default: forward)")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write the graph after each stage to this folder")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=int, metavar="N", help="default: KILN_THREADS, or the cores that the process may use"
    )
    parser.add_argument(
        "--no-winograd",
        dest="winograd",
        action="store_false",
        help="keep a NaN from spreading to its neighbours; slower",
    )


def _warn_if_seeded(name: str, metadata: Mapping[str, str]) -> None:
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
    _warn_if_seeded(name, named.metadata)
    return named


def _open_file(options: argparse.Namespace, settings: dict[str, Any]) -> CompiledModel:
    for option in ("shape", "task", "cache_length"):
        if getattr(options, option, None) not in (None, []):
            raise InputError(f"'{options.model}' is already captured, so --{option.replace('_', '-')} cannot apply.")
    with terminal.working(f"Compiling {options.model}"):
        program = compiler.compile(options.model, **settings)
    _warn_if_seeded(options.model, program.metadata)
    if not getattr(options, "input", None) and not getattr(options, "text", None):
        return CompiledModel(program, {})
    specs = program.method(options.method).inputs
    given = inputs.read_inputs(options, Preparation(program.metadata, specs), [spec.name for spec in specs])
    return CompiledModel(program, conversion.converted_for(given, specs))


def open_for(options: argparse.Namespace) -> NamedModel:
    return open_named(options.model, options.task, not options.seeded, precision=options.precision)


def _compile_in_float32(options: argparse.Namespace, generates: bool, named: NamedModel | None) -> CompiledModel:
    settings = {key: getattr(options, key) for key in ("threads", "winograd", "low_memory", "dump") if key in options}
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
    check_precision(options)
    found = _compile_in_float32(options, generates, named)
    if options.precision != "fp32":
        batches, example = batches_for(found, options, found.program.method(options.method))
        with terminal.working(f"Reducing to {options.precision}"):
            found.program = found.program.with_precision(
                options.precision, batches, max_error=options.max_error, example=example, method=options.method
            )
    return found


def check_precision(options: argparse.Namespace) -> None:
    if options.calibration and options.precision not in ("int8", "int4"):
        raise InputError("--calibration applies only with --precision int8 or int4.")
    if options.max_error is not None and not options.calibration:
        raise InputError("--max-error needs --precision int8 or int4, and --calibration to measure the error on.")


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
