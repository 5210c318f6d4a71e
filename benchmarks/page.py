"""The manual's page of figures, from the results."""

import re
import statistics
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import chart
from benchmarks.race import FLOAT32_TOLERANCE, TURN_SECONDS, disturbed_share
from benchmarks.report import TIE, Races, Report
from benchmarks.results import Results
from benchmarks.section import Section

_WIDTH = 130
_MAX_NOTE = 120
# Medians hide fewer disturbed turns than this.
_DISTURBED_SHARE = 0.2

_CPU_KINDS = {"AVX2": "AVX2 alone", "AVX512": "AVX-512", "AMX": "AMX", "NEON": "Arm"}

_INTRODUCTION = """# Performance

[`scripts/benchmark`](#measuring-again) writes this page for the CPU at hand. These figures are from {machine}. \
**They say nothing of {others} or GPUs, which are not measured here.**

![Kiln's speed-up over the fastest right peer](speed.svg)

Each contender has a process of its own and the same number of threads, and its result is checked against \
PyTorch eager. In float32 it is right within {tolerance:g} of the largest value, which is also how errors are \
given. The contenders then take turns of {turn:g} s or one call, each stopped during the others' turns. A \
speed-up is the median, across rounds, of the fastest right peer's time over Kiln's, so below 1 Kiln is slower. Unless \
a section says otherwise, models are in float32 at batch 1.

On a machine that shares its cores, trust ratios more than times, and take a difference of under 10% in one \
ratio for noise. Other CPUs, numbers of threads and batch sizes give other ratios: [`kiln \
compare`](comparing.md) measures your own model. `scripts/test-gpu` times the GPU routes, and the engine on more and \
more cores."""

_COMMANDS = """## Measuring again

```console
scripts/benchmark                             # every section
scripts/benchmark inference memory            # those two, keeping the other sections' results from this CPU
scripts/benchmark inference --only vit --rounds 15
scripts/benchmark --slow-peers                # also Inductor, IREE and ExecuTorch's own exporter and quantiser
scripts/benchmark --prepare-only              # captures, exports and quantises, and times nothing
```

It needs Linux, and drops a case if another process ran during most of its turns. It keeps its results and about \
25 GB of prepared models in `build/benchmark`. Pretrained models come from the Hugging Face hub. llama.cpp's \
programs must be on `PATH`, built for this CPU: conda-forge's x86 build has no AVX2, and is refused."""


def _wrapped(block: str) -> str:
    if block.startswith(("|", "```")):
        return block
    indent = "    " * block.startswith("- ")
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, block.splitlines()))


def _absences(races: Races) -> Iterator[str]:
    """Why a contender has no figure."""
    cases: dict[tuple[str, str, str], list[str]] = {}
    for case, race in races.items():
        for name, result in race.items():
            if result.note:
                without_paths = re.sub(r"(?<![\w.])/\S*/", "", result.note).replace("`", "")
                note = textwrap.shorten(without_paths, _MAX_NOTE, placeholder=" ...")
                cases.setdefault((name, result.status, note), []).append(case)
    for (name, status, note), affected in cases.items():
        where = f" on {', '.join(affected)}" * (status == "failed")
        yield f"- {name} {'failed' if status == 'failed' else 'is missing'}{where}: `{note}`"


def _noise(timings: Sequence[Sequence[float]]) -> str:
    shares = [abs(t / statistics.median(seconds) - 1) for seconds in timings if len(seconds) > 1 for t in seconds]
    return f", which were {statistics.mean(shares):.0%} from their medians on average" if shares else ""


def _report(name: str, section: Section, results: Results) -> Report:
    report, measured = Report(), results.sections.get(name, {})
    races = {case: measured[case].race for case in section.cases if case in measured}
    if not races:
        report.text(f"Not measured. Run `scripts/benchmark {name}`.")
        return report
    section.report(report, races)
    if absences := list(_absences(races)):
        report.blocks.append("\n".join(absences))
    timings = [result.seconds for race in races.values() for result in race.values() if result.seconds]
    rounds = ", ".join(map(str, sorted({len(seconds) for seconds in timings})))
    report.text(f"`scripts/benchmark {name}`; rounds: {rounds or 'none'}{_noise(timings)}.")
    disturbed = [case for case, race in races.items() if disturbed_share(race) > _DISTURBED_SHARE]
    if section.is_timed and disturbed:
        report.blocks[-1] += (
            f" **Another process ran during some turns of these, so trust them less:** {'; '.join(disturbed)}."
        )
    if others := [case for case in section.cases if case not in races]:
        report.blocks[-1] += f" Not measured: {'; '.join(others)}."
    return report


def _link(title: str) -> str:
    return f"[{title}](#{re.sub(r'[^a-z0-9 -]', '', title.lower()).replace(' ', '-')})"


def _losses(reports: Mapping[str, Report]) -> Iterator[str]:
    yield "## Where Kiln loses"
    losing = [(title, report) for title, report in reports.items() if report.losses]
    losses = [f"- {_link(title)}" + "".join(f"\n  - {loss}" for loss in report.losses) for title, report in losing]
    yield "\n".join(losses) or "In nothing that was measured."
    if ties := [f"- {_link(title)}: {'; '.join(report.ties)}." for title, report in reports.items() if report.ties]:
        yield f"It only ties, with a lead of under {TIE - 1:.0%}, in these:"
        yield "\n".join(ties)


def _provenance(results: Results) -> str:
    measurements = [measurement for cases in results.sections.values() for measurement in cases.values()]
    versions = dict.fromkeys(" ".join(pair) for measurement in measurements for pair in measurement.versions.items())
    dates = sorted({measurement.date for measurement in measurements})
    return f"Measured on {', '.join(dates)} with {', '.join(versions)}." if dates else "Nothing has been measured."


def write(results: Results, sections: Mapping[str, Section], folder: Path) -> None:
    reports = {section.title: _report(name, section, results) for name, section in sections.items()}
    others = ", ".join(kind for name, kind in _CPU_KINDS.items() if f"with {name}," not in results.machine)
    facts = {"machine": results.machine, "others": others, "tolerance": FLOAT32_TOLERANCE, "turn": TURN_SECONDS}
    blocks = _INTRODUCTION.format(**facts).split("\n\n")
    blocks += _losses(reports)
    for title, report in reports.items():
        blocks += [f"## {title}", *report.blocks]
    blocks += [*_COMMANDS.split("\n\n"), f"{_provenance(results)} {results.note}"]
    (folder / "performance.md").write_text("\n\n".join(map(_wrapped, blocks)) + "\n", encoding="utf-8")
    panels = {title: ratios for report in reports.values() for title, ratios in report.panels.items()}
    (folder / "speed.svg").write_text(chart.draw(panels, results.machine), encoding="utf-8")
