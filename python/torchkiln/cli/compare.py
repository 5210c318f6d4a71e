"""Find which runtime is fastest, and right, for each model."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live

from torchkiln import models
from torchkiln._extras import need
from torchkiln.cli import subject, terminal
from torchkiln.cli.compile import check_destination
from torchkiln.cli.shapes import parse_shape
from torchkiln.cli.trainee import at_least
from torchkiln.comparing import compare
from torchkiln.comparing.page import save_html
from torchkiln.comparing.report import COLUMNS, Report, save_json
from torchkiln.errors import Error
from torchkiln.training.compiler import CLASSIFY


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="torchvision:NAME, timm:NAME, hf:OWNER/NAME, or file.py:Class")
    add("--backends", metavar="A,B", help="names from `kiln backends`, or all (default: those ready and quick)")
    add("--train", action="store_true", help="time a step of SGD; a classifier gets a cross-entropy loss")
    add("--shape", action="append", default=[], type=parse_shape, metavar="[NAME=]SIZES[:DTYPE]", help="set an input")
    add("--task", metavar="NAME", help="chooses the class of an hf: model, as for kiln run")
    add("--threads", type=int, metavar="N", help="for every back end (default: as for kiln run)")
    add("--atol", type=at_least(0, float), default=0.0, metavar="X", help="absolute tolerance (default: 0)")
    add("--rtol", type=at_least(0, float), metavar="X", help="of the largest expected value (default: 1e-4)")
    add("--rounds", type=at_least(1), default=7, metavar="N", help="turns for each back end (default: 7)")
    add("--timeout", type=at_least(1, float), default=600.0, metavar="S", help="for each back end (default: 600)")
    add("--trials", type=at_least(1), metavar="N", help="the budget of tvm_tuned (default: 256)")
    add("--json", type=Path, metavar="FILE", help="write the figures as JSON")
    add("--html", type=Path, metavar="FILE", help="write a page with charts")


def _table_of(report: Report) -> tuple[Any, ...]:
    return (*COLUMNS, "note"), [[*row.cells(), row.note] for row in report.in_order()], COLUMNS[2:]


@contextlib.contextmanager
def _live_table() -> Iterator[Callable[[Report], None]]:
    if not sys.stderr.isatty():
        yield lambda report: None
        return
    # It redraws only when told to, which is between turns.
    with Live(console=Console(stderr=True), transient=True, auto_refresh=False) as live:
        yield lambda report: live.update(terminal.table_of(*_table_of(report)), refresh=True)


def _problem(name: str, options: argparse.Namespace) -> tuple[Any, Any, Any, str | None]:
    """The model, its arguments and keyword arguments, and its loss."""
    if models.is_file(name):
        return name, None, None, None
    import torch

    from torchkiln.capture.tracing import example_call
    from torchkiln.cli import examples
    from torchkiln.training.classifiers import scores_of

    named = subject.open_named(name, options.task)
    args, kwargs = example_call(examples.example_for(named, "forward", options.shape, {}))
    if not options.train:
        return named.module, args, kwargs, None
    with torch.no_grad():
        scores = scores_of(named.module(*args, **kwargs))
    if not (isinstance(scores, torch.Tensor) and scores.dim() == 2):
        return named.module.train(), args, kwargs, None
    return named.module.train(), (*args, torch.arange(len(scores)) % scores.shape[1]), kwargs, CLASSIFY


def _compare(name: str, options: argparse.Namespace) -> Report:
    model, args, kwargs, loss = _problem(name, options)
    settings = {
        key: getattr(options, key) for key in ("backends", "train", "threads", "atol", "rtol", "rounds", "timeout")
    }
    settings["options"] = {"trials": options.trials} if options.trials else {}
    with _live_table() as show:
        return compare(model, args, kwargs, loss=loss, name=name, on_progress=show, **settings)


def execute(options: argparse.Namespace) -> None:
    for path in filter(None, (options.json, options.html)):
        check_destination(path)
    need("torch", "Comparing runtimes")
    need("cloudpickle", "Comparing runtimes")
    from torchkiln.comparing.contest import choose_backends

    choose_backends(options.backends, options.train)
    reports, failures = [], []
    for name in options.models:
        try:
            reports.append(_compare(name, options))
        except Error as error:
            if len(options.models) == 1:
                raise
            terminal.complain(f"{name}: {error}")
            failures.append(name)
            continue
        terminal.say(f"{name}: {reports[-1].setting}")
        terminal.show_table(*_table_of(reports[-1]))
        terminal.say(f"fastest that is right: {reports[-1].fastest}\n")
        # After each model, so that an interrupted run keeps what it has.
        for path, save in ((options.json, save_json), (options.html, save_html)):
            if path:
                save(reports, path)
    if failures:
        raise Error(f"Could not compare {', '.join(failures)}.")
