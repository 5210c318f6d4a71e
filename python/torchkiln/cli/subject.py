"""The model that a command works on, and the options that say how to compile it."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from torchkiln import compiler, models
from torchkiln._arrays import Array
from torchkiln._stages import Stages
from torchkiln.cli import inputs, terminal
from torchkiln.cli.shapes import parse_shape
from torchkiln.errors import InputError
from torchkiln.example import Method
from torchkiln.models.named import NamedModel
from torchkiln.program import Program


@dataclass
class Subject:
    program: Program
    # What --input gave, by input name.
    given: dict[str, Array]
    # These two are None for a file.
    named: NamedModel | None = None
    example: Method | None = None


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a .pt2 or .kiln file, torchvision:NAME, timm:NAME, hf:OWNER/NAME, or file.py:Class",
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=parse_shape,
        metavar="[NAME=]SIZES[:DTYPE]",
        help="set an input, as in x=batch:1..64,3,224,224:float32",
    )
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


def open_named(name: str) -> NamedModel:
    stages = Stages()
    with terminal.working(f"Loading {name}"):
        named = models.open_model(name)
    stages.finished("load model")
    return named


def compile_subject(options: argparse.Namespace) -> Subject:
    settings = {key: getattr(options, key) for key in ("threads", "winograd", "low_memory", "dump") if key in options}
    files = getattr(options, "input", [])
    if models.is_file(options.model):
        if options.shape:
            raise InputError(f"'{options.model}' is already captured, so --shape cannot change it.")
        with terminal.working(f"Compiling {options.model}"):
            program = compiler.compile(options.model, **settings)
        names = [spec.name for spec in program.method(options.method).inputs] if files else []
        return Subject(program, inputs.read_inputs(files, names, None))
    named = open_named(options.model)
    from torchkiln.cli import examples  # needs PyTorch, which a file does not

    given = inputs.read_inputs(files, examples.parameters_of(named, options.method), named)
    example = examples.example_for(named, options.method, options.shape, given)
    with terminal.working(f"Compiling {options.model}"):
        program = compiler.compile(
            named.module, methods={options.method: example}, metadata={"source": options.model}, **settings
        )
    return Subject(program, given, named, example)
