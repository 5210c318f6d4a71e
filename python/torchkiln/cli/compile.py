"""Compile a model to a .kiln file."""

import argparse
from pathlib import Path

from torchkiln.cli import subject, terminal, trainee
from torchkiln.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject.add_model_arguments(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="the file to write")
    parser.add_argument(
        "--train", action="store_true", help="write a checkpoint to train; a classifier gets a cross-entropy loss"
    )
    trainee.add_arguments(parser.add_argument_group("with --train"))


def execute(options: argparse.Namespace) -> None:
    if not options.train and (given := trainee.given_arguments(options)):
        raise InputError(f"{given[0]} applies only with --train.")
    program = trainee.compile_trainee(options) if options.train else subject.compile_subject(options).program
    with terminal.working(f"Writing {options.output}"):
        program.save(options.output)
    terminal.say(f"Wrote {options.output} ({terminal.size_text(options.output.stat().st_size)})")
