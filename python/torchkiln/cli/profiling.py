"""`--profile` and `--trace`: which layers take the time."""

import argparse
import collections
import re
from collections.abc import Sequence
from pathlib import Path

from torchkiln._arrays import Array
from torchkiln._timing import call_times
from torchkiln.benchmark.results import figure
from torchkiln.cli import terminal, timing
from torchkiln.profiles import Profile, ProfileStep
from torchkiln.program import CompiledMethod

_SLOWEST = 10
_FIGURES = ("ms", "share", "GFLOP/s")
# The first index with a name after it, as in encoder.layer.3.output.
_BLOCK_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", action="store_true", help="show the slowest layers, and then each step's time")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write the steps' times as JSON for Perfetto")


def _typical_profile(method: CompiledMethod, arrays: Sequence[Array]) -> Profile:
    """Each step's median over several calls."""
    args, kwargs = method.signature.unflatten([array.copy() for array in arrays])
    runs: list[Profile] = []
    method.profile(*args, **kwargs)
    call_times(lambda: runs.append(method.profile(*args, **kwargs)), timing.SECONDS, least=3, most=200)
    # State or a random number may send some calls down another branch.
    paths = collections.defaultdict(list)
    for run in runs:
        paths[tuple((step.module, step.operators) for step in run)].append(run)
    samples = zip(*max(paths.values(), key=len), strict=True)
    return Profile(sorted(steps, key=lambda step: step.seconds)[len(steps) // 2] for steps in samples)


def _show_rows(title: str, rows: Sequence[ProfileStep], total: float) -> None:
    cells = (
        (
            row.module or "(top level)",
            f"{1e3 * row.seconds:.3f}",
            f"{row.seconds / (total or 1):.1%}",
            f"{row.gflops:.1f}" if row.flops else "",
            row.kernel,
            "x".join(map(str, row.shape)),
            row.operators,
        )
        for row in rows
    )
    terminal.say(f"\n{title}:")
    terminal.show_table(("module", *_FIGURES, "kernel", "shape", "operators"), cells, _FIGURES)


def _show_slowest(what: str, layers: Sequence[ProfileStep], total: float) -> None:
    shown = layers[:_SLOWEST]
    share = sum(layer.seconds for layer in shown) / (total or 1)
    _show_rows(f"{what} ({len(shown)} of {len(layers)}, with {share:.0%} of {figure(1e3 * total)} ms)", shown, total)


def _show(profile: Profile) -> None:
    total, layers = profile.seconds, profile.layers()
    _show_slowest("Slowest layers", layers, total)
    if plain := Profile(step for step in profile if step.kernel == "reference"):
        terminal.say(
            f"{len(plain)} of {len(profile)} steps, with {plain.seconds / (total or 1):.1%} of the time, have no tuned "
            "kernel and ran on the reference interpreter."
        )
    repeated = profile.layers(lambda name: _BLOCK_INDEX.sub("*", name, count=1))
    if len(layers) > max(len(repeated), _SLOWEST):
        _show_slowest("Summed over repeated blocks", repeated, total)
    _show_rows("Each step, in order. One that fuses several layers has the main one's name", profile, total)


def report(options: argparse.Namespace, method: CompiledMethod, arrays: Sequence[Array]) -> None:
    if not (options.profile or options.trace):
        return
    with terminal.working("Profiling"):
        profile = _typical_profile(method, arrays)
    if options.profile:
        _show(profile)
    if options.trace:
        profile.save_trace(options.trace)
        terminal.say(f"Wrote {options.trace}, which opens in Perfetto (ui.perfetto.dev)")
