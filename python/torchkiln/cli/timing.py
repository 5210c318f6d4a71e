"""The time of a call, beside PyTorch's."""

import statistics
import sys
from collections.abc import Callable

from torchkiln._arrays import Array
from torchkiln._timing import call_times
from torchkiln.benchmark.results import figure, verdict
from torchkiln.cli import check, terminal
from torchkiln.cli.compiling import CompiledModel
from torchkiln.verify.calls import call_with

SECONDS = 0.5


def _milliseconds(call: Callable[[], object]) -> float:
    call()
    return 1e3 * statistics.median(call_times(call, SECONDS, least=3, most=10_000))


def show_times(found: CompiledModel, name: str, arrays: list[Array], with_eager: bool) -> None:
    method, threads = found.program.clone().method(name), found.program.threads
    ours = _milliseconds(call_with(method, method, arrays, in_torch=False))
    line = f"time:  {figure(ours)} ms on {threads} thread{'s' * (threads > 1)} ({found.program.instruction_set})"
    if with_eager:
        sys.modules["torch"].set_num_threads(threads)
        theirs = _milliseconds(call_with(check.eager_method(found, name), method, arrays, in_torch=True))
        line += f"; PyTorch eager {figure(theirs)} ms, so Kiln is {verdict(ours, theirs)}"
    terminal.say(line)
