"""The `kiln` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from torchkiln import __version__
from torchkiln.cli import destinations, terminal
from torchkiln.cli.commands import backends, chat, compare, compile, dispatches, export, inspect, run, train
from torchkiln.errors import Error

_INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kiln", description="Compile PyTorch models and run them fast on the CPU.")
    parser.add_argument("--version", action="version", version=f"kiln {__version__}")
    parser.add_argument("-v", "--verbose", action="store_true", help="log each stage with its time")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (run, chat, compile, export, dispatches, train, compare, inspect, backends):
        summary = (command.__doc__ or "").strip()
        subparser = commands.add_parser(command.__name__.rpartition(".")[2], help=summary, description=summary)
        subparser.add_argument(
            "-v", "--verbose", action="store_true", default=argparse.SUPPRESS, help="log each stage with its time"
        )
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 when done and 1 when refused or failed. Wrong usage exits with 2."""
    options = _parser().parse_args(arguments)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        with terminal.logging_to_stderr(options.verbose):
            destinations.check(options)
            options.execute(options)
    except Error as error:
        terminal.complain(str(error))
        return 1
    except MemoryError:
        terminal.complain("Out of memory.")
        return 1
    except KeyboardInterrupt:
        terminal.complain("Interrupted.")
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the reader has left; say no more
        return 1
    return 0
