"""Compile a model to a .kiln file."""

import argparse
from pathlib import Path

from torchkiln import compiler
from torchkiln.cli import compiling, model_options, resuming, terminal, trainers, training_options
from torchkiln.errors import Error, FileError, InputError
from torchkiln.training.trainer import Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model_arguments(parser)
    model_options.add_shape_argument(parser)
    model_options.add_method_argument(parser)
    model_options.add_precision_arguments(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="the file to write")
    parser.add_argument(
        "--train", action="store_true", help="write a checkpoint to train; a classifier gets a cross-entropy loss"
    )
    training_options.add_arguments(parser.add_argument_group("with --train"))


def _is_trained_checkpoint(path: Path) -> bool:
    try:
        held = compiler.load(path, threads=1, low_memory=True, data_parallel=False) if path.is_file() else None
    except Error:
        return False
    if not isinstance(held, Trainer):
        return False
    steps = (count for (_, role), count in held._core.optimizer_state().items() if role == "step")
    return resuming.PROGRESS_KEY in held.metadata or any(map(int, steps))


def _refuse_inference_options(options: argparse.Namespace) -> None:
    if options.calibration or options.max_error is not None:
        raise InputError(f"{'--calibration' if options.calibration else '--max-error'} does not apply to training.")
    if options.method != "forward":
        raise InputError("Only forward() can be trained from the command line.")


def execute(options: argparse.Namespace) -> None:
    if not options.train and (given := training_options.given_arguments(options)):
        raise InputError(f"{given[0]} applies only with --train.")
    if options.train:
        _refuse_inference_options(options)
    if _is_trained_checkpoint(options.output):
        raise FileError(f"'{options.output}' is a checkpoint that has been trained. Remove it, or choose another -o.")
    program = trainers.compile_trainer(options) if options.train else compiling.compile_model(options).program
    with terminal.working(f"Writing {options.output}"):
        program.save(options.output)
    terminal.say(f"Wrote {options.output} ({terminal.size_text(options.output.stat().st_size)})")
