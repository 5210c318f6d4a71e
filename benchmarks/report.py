"""What a section writes its part of the page with. Every comparison goes through here, so no loss is left out."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.race import Race, Result

# A smaller lead counts as a tie.
TIE = 1.05

Races = Mapping[str, Race]


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def median_seconds(result: Result) -> float:
    return statistics.median(result.seconds)


def milliseconds(result: Result) -> str:
    return number(1e3 * median_seconds(result))


def megabytes(result: Result) -> str:
    return f"{result.peak_bytes / 1e6:.0f}"


def file_megabytes(result: Result) -> str:
    return number(result.facts["bytes"] / 1e6)


def error_text(result: Result) -> str:
    return f"{result.error:.0e}" if result.error else "0"


def cell(race: Race, name: str, show: Callable[[Result], str] = milliseconds) -> str:
    """A contender that has no figure shows why."""
    if name not in race:
        return ""
    result = race[name]
    return show(result) + " (wrong)" * (result.status == "wrong") if result.seconds else result.status


def contenders_in(races: Races) -> list[str]:
    return list(dict.fromkeys(name for race in races.values() for name in race))


def right_peers(race: Race) -> list[str]:
    return [name for name, result in race.items() if result.status == "ok" and not name.startswith("Kiln")]


@dataclass
class Lead:
    """How many times Kiln's cost a peer's is. Without a ratio, `peer` says why there is none."""

    ratio: float | None
    peer: str

    def __str__(self) -> str:
        return self.peer if self.ratio is None else f"{self.ratio:.2f}"

    def cells(self) -> list[str]:
        return [str(self), "" if self.ratio is None else self.peer]


@dataclass
class Report:
    blocks: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    ties: list[str] = field(default_factory=list)
    # For the chart: by title, and then by label.
    panels: dict[str, dict[str, float]] = field(default_factory=dict)

    def text(self, words: str) -> None:
        self.blocks.append(" ".join(words.split()))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Columns of figures are aligned to the right."""
        body = [[*row, *[""] * (len(header) - len(row))] for row in rows]
        rule = ["--:" if any(text[:1].isdigit() for text in column) else "---" for column in zip(*body, strict=True)]
        if body:
            self.blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body)))

    def lead(
        self,
        label: str,
        race: Race,
        ours: str = "Kiln",
        peers: Sequence[str] | None = None,
        costs: Callable[[Result], Sequence[float]] = lambda result: result.seconds,
        wording: str = "{:.2f} of the speed of {}",
    ) -> Lead:
        """Over the best of the `peers` that are right: the median, across rounds, of its cost over Kiln's."""
        if race[ours].status != "ok":
            self.losses.append(f"{label}: {'too far from PyTorch' if race[ours].seconds else 'it does not run'}")
            return Lead(None, race[ours].status)
        right = right_peers(race) if peers is None else [peer for peer in peers if race[peer].status == "ok"]
        if not right:
            return Lead(None, "no right peer")
        ratio, peer = min(
            (statistics.median(b / a for a, b in zip(costs(race[ours]), costs(race[peer]), strict=True)), peer)
            for peer in right
        )
        if round(ratio, 2) < 1:
            self.losses.append(f"{label}: {wording.format(ratio, peer, 1 / ratio)}")
        elif round(ratio, 2) < TIE:
            self.ties.append(label)
        return Lead(ratio, peer)

    def memory_lead(self, label: str, race: Race, ours: str = "Kiln") -> Lead:
        wording = "{2:.2f} times the memory of {1}"
        return self.lead(label, race, ours, costs=lambda result: [result.peak_bytes], wording=wording)

    def accuracy_lead(self, label: str, race: Race, ours: str, peers: Sequence[str] | None = None) -> Lead:
        wording = "{2:.2f} times the error of {1}"
        return self.lead(label, race, ours, peers, costs=lambda result: [result.error], wording=wording)

    def mean(self, leads: Mapping[str, Lead], panel: str = "") -> list[str]:
        """The start of a table's last row. With a `panel`, the leads also go into the chart under that title."""
        ratios = {label: lead.ratio for label, lead in leads.items() if lead.ratio is not None}
        if not ratios:
            return ["Geometric mean"]
        mean = statistics.geometric_mean(ratios.values())
        if panel:
            self.panels[panel] = ratios | {"geometric mean": mean}
        return ["Geometric mean" + f" of {len(ratios)}" * (len(ratios) < len(leads)), f"{mean:.2f}"]

    def speed_table(self, title: str, races: Races, panel: str = "", has_mean: bool = True) -> None:
        """For each case, Kiln's speed-up over the fastest right peer."""
        leads = {case: self.lead(case, race) for case, race in races.items()}
        rows = [
            [case, *lead.cells(), cell(race, "Kiln"), cell(race, lead.peer), cell(race, "Kiln", error_text)]
            for (case, race), lead in zip(races.items(), leads.values(), strict=True)
        ]
        header = [title, "Speed-up", "Fastest peer", "Kiln, ms", "That peer, ms", "Kiln's error"]
        self.table(header, [*rows, self.mean(leads, panel)] if has_mean and rows else rows)

    def grid(self, title: str, races: Races, show: Callable[[Result], str] = milliseconds) -> None:
        """A row for each contender, and a column for each case."""
        rows = ([name, *(cell(race, name, show) for race in races.values())] for name in contenders_in(races))
        self.table([title, *races], rows)

    def slow_peers(self, races: Races, peers: Mapping[str, str]) -> None:
        """Says which of these contenders were left out, each by its description."""
        if absent := [text for name, text in peers.items() if any(name not in race for race in races.values())]:
            self.text(f"Left out without `--slow-peers`: {', '.join(absent)}.")
