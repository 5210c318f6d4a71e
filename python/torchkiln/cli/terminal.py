"""What the command line shows. Names from models and files stay text: no markup, no control codes."""

import contextlib
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from torchkiln._stages import log

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_WIDTH_WHEN_PIPED = 200


def _plain(text: str) -> str:
    return _CONTROL_CODES.sub(lambda match: repr(match.group())[1:-1], text)


def say(text: str = "") -> None:
    print(_plain(text), flush=True)


def write(text: str) -> None:
    """Without ending the line."""
    print(_plain(text), end="", flush=True)


def complain(text: str) -> None:
    print(f"kiln: {_plain(text)}", file=sys.stderr, flush=True)


def table_of(columns: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> Table:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right" if column in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_plain(cell)) for cell in row))
    return table


def show_table(columns: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> None:
    Console(width=None if sys.stdout.isatty() else _WIDTH_WHEN_PIPED).print(table_of(columns, rows, numeric))


@contextlib.contextmanager
def working(activity: str) -> Iterator[None]:
    """Shows a spinner on a terminal while long work goes on."""
    if not sys.stderr.isatty():
        yield
        return
    with Console(stderr=True).status(Text(_plain(activity)), refresh_per_second=4):
        yield


@contextlib.contextmanager
def progress(activity: str, total: int, shown: bool = True) -> Iterator[Callable[[int, str], None]]:
    """Shows a bar on a terminal. The function that it gives takes the amount just done, and a note."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    hidden = not (shown and sys.stderr.isatty())
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4, disable=hidden) as bar:
        task = bar.add_task(_plain(activity), total=total, note="")
        yield lambda amount, note: bar.update(task, advance=amount, note=note)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


@contextlib.contextmanager
def logging_to_stderr(verbose: bool) -> Iterator[None]:
    handler, level, propagates = _StderrHandler(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO if verbose else logging.WARNING)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates


def size_text(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"
