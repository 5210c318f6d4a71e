"""List the back ends, and what each still needs here."""

import argparse

from torchkiln import backends
from torchkiln.cli import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these")


def execute(options: argparse.Namespace) -> None:
    with terminal.working("Looking for runtimes"):
        chosen = [backends.backend_named(name) for name in options.names] or backends.all_backends()
        reasons = [backend.why_not() for backend in chosen]
    rows = (
        (b.name, "no" if reason else "yes", "yes" if b.prepare_training else "no", b.summary, reason or "")
        for b, reason in zip(chosen, reasons, strict=True)
    )
    terminal.show_table(("back end", "ready", "trains", "what it is", "why not"), rows)
