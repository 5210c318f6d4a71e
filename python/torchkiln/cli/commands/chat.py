"""Talk with a language model. Each line is a message; /clear starts again, and Ctrl-D leaves."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from torchkiln.cli import generating, model_options, program_cache, terminal
from torchkiln.errors import InputError
from torchkiln.generation import texts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model_arguments(parser, "hf:OWNER/NAME[@REVISION], or a .kiln file that was compiled from one")
    model_options.add_precision_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system message (default: as the chat template says)")
    model_options.add_engine_arguments(parser)
    generating.add_arguments(parser)
    parser.set_defaults(shape=[], method="forward")


def _lines(is_live: bool) -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_live else "").strip():
                yield line


def execute(options: argparse.Namespace) -> None:
    program = program_cache.compile_to_generate(options).program
    if not texts.tokenizer_of(program).chat_template:
        raise InputError(f"'{options.model}' has no chat template. `kiln run --text` continues a text with it.")
    opening = [{"role": "system", "content": options.system}] if options.system else []
    messages, is_live = opening, sys.stdin.isatty()
    for line in _lines(is_live):
        if line == "/clear":
            messages = opening
            continue
        asked, tokens = [*messages, {"role": "user", "content": line}], list[int]()
        try:
            generating.stream(program, asked, generating.given_options(options), tokens)
        except KeyboardInterrupt:  # ends the reply, and the conversation goes on
            if not is_live:
                raise
        except InputError as error:
            if not is_live:
                raise
            terminal.complain(f"{error} /clear starts a new conversation.")
            continue
        messages = [*asked, {"role": "assistant", "content": texts.tokenizer_of(program).decode(tokens)}]
