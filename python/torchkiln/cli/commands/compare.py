"""Find which runtime is fastest, and right, for each model."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.live import Live

from torchkiln import models
from torchkiln._extras import need
from torchkiln.benchmark import summary
from torchkiln.benchmark.page import save_html
from torchkiln.benchmark.report import Report
from torchkiln.benchmark.results import COLUMNS
from torchkiln.benchmark.settings import Settings, choose_backends, thread_count
from torchkiln.cli import compiling, model_options, terminal
from torchkiln.cli.option_types import at_least
from torchkiln.errors import Error
from torchkiln.example import Method

if TYPE_CHECKING:
    from torchkiln.benchmark.case import Case


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="torchvision:NAME, timm:NAME, hf:OWNER/NAME[@REVISION], or file.py:Class",
    )
    add("--backends", metavar="A,B", help="names from `kiln backends`, or all (default: those ready and quick)")
    add("--train", action="store_true", help="time a step of SGD; a classifier gets a cross-entropy loss")
    model_options.add_shape_argument(parser)
    add("--batch-size", type=at_least(1), metavar="N", help="the first size of every input (default: the example's)")
    model_options.add_loading_arguments(parser)
    add("--threads", type=int, metavar="N", help="for every back end (default: as for kiln run)")
    add("--atol", type=at_least(0, float), default=0.0, metavar="X", help="absolute tolerance (default: 0)")
    add("--rtol", type=at_least(0, float), metavar="X", help="of the largest expected value (default: 1e-4)")
    add("--rounds", type=at_least(1), default=7, metavar="N", help="turns for each back end (default: 7)")
    add("--timeout", type=at_least(1, float), default=600.0, metavar="S", help="for each back end (default: 600)")
    add("--trials", type=at_least(1), metavar="N", help="the budget of tvm_tuned (default: 256)")
    add("--keep", type=Path, metavar="DIR", help="cache other runtimes' exported files here")
    add("--json", type=Path, metavar="FILE", help="write the figures as JSON")
    add("--html", type=Path, metavar="FILE", help="write a page with charts")


def _table_of(report: Report) -> tuple[Any, ...]:
    return (*COLUMNS, "note"), [[*row.cells(), row.remarks] for row in report.in_order()], COLUMNS[2:]


@contextlib.contextmanager
def _live_table() -> Iterator[Callable[[Report], None]]:
    if not sys.stderr.isatty():
        yield lambda report: None
        return
    # It redraws only when told to, which is between turns.
    with Live(console=Console(stderr=True), transient=True, auto_refresh=False) as live:
        yield lambda report: live.update(terminal.table_of(*_table_of(report)), refresh=True)


def _show(report: Report) -> None:
    terminal.say(f"{report.model}: {report.setting}")
    terminal.show_table(*_table_of(report))
    terminal.say(f"{report.headline}\n")


def _case_for(name: str, options: argparse.Namespace) -> "Case":
    from torchkiln.benchmark import case, named_cases

    if models.is_file(name):
        return case.make_case(name, Method(), options.train, None)  # which refuses it
    named = compiling.open_named(name, options.task, not options.seeded, options.train)
    return named_cases.case_for(named, options.shape, options.batch_size, options.train)


def execute(options: argparse.Namespace) -> None:
    need("torch", "Comparing runtimes")
    need("cloudpickle", "Comparing runtimes")
    from torchkiln.benchmark import process, runner

    chosen = choose_backends(options.backends, options.train)
    threads, extras = thread_count(options.threads), {"trials": options.trials} if options.trials else {}
    settings = Settings(threads, options.atol, options.rtol, options.rounds, options.timeout, extras, options.keep)
    reports, failures = [], []
    with contextlib.closing(process.Launcher(threads)) as launcher:
        for name in options.models:
            try:
                case = _case_for(name, options)
                with _live_table() as show:
                    reports.append(runner.measure(name, case, chosen, settings, launcher, show))
            except Error as error:
                if len(options.models) == 1:
                    raise
                terminal.complain(f"{name}: {error}")
                failures.append(name)
                continue
            _show(reports[-1])
            # After each model, so that an interrupted run keeps what it has.
            for path, save in ((options.json, summary.save_json), (options.html, save_html)):
                if path:
                    save(reports, path)
    for found in summary.summarize(reports):
        terminal.say(f"{found.title}:")
        terminal.show_table(summary.COLUMNS, found.table(), ("speed-up", "ms", "its ms"))
    if failures:
        raise Error(f"Could not compare {', '.join(failures)}.")
