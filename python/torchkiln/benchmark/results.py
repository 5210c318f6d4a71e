"""What a comparison found."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from torchkiln.errors import InputError

Status = Literal["waiting", "preparing", "ok", "wrong", "failed", "crashed", "timed out", "unavailable"]

BASELINE = "eager"
COLUMNS = (
    "back end",
    "status",
    "error",
    "compile s",
    "median ms",
    "p10",
    "p90",
    "total s",
    "speed-up",
    "MB",
    "file MB",
)


def figure(value: float) -> str:
    """Three digits, or more where they come before the point."""
    return f"{value:.{max(2 - math.floor(math.log10(float(f'{value:.3g}'))), 0)}f}" if value else "0"


def verdict(ours: float, theirs: float) -> str:
    """How a time compares with another. It is worked out from the figures as shown, so that it agrees with them."""
    ours, theirs = float(figure(ours)), float(figure(theirs))
    ratio = figure(max(ours, theirs) / min(ours, theirs))
    return "as fast" if ratio == "1.00" else f"{ratio} times {'faster' if ours < theirs else 'slower'}"


@dataclass
class Row:
    """One back end's line in a `Report`. A figure is None if it was not measured."""

    backend: str
    status: Status = "waiting"
    # Why it is not ok, or that it is too close to the fastest to tell.
    note: str = ""
    # The largest difference from eager, over the largest expected magnitude.
    error: float | None = None
    # From the model to its first result.
    compile_seconds: float | None = None
    # Whether that includes the time that kept files took in the run that wrote them.
    reused: bool = False
    # Of the timed calls, with each round weighing the same. They have three digits, as shown.
    median_ms: float | None = None
    p10_ms: float | None = None
    p90_ms: float | None = None
    # Of all the timed calls.
    total_seconds: float | None = None
    calls: int = 0
    # Eager's median over this one's.
    speed_up: float | None = None
    # For Kiln's engine: the fastest other runtime that is right at no lower precision, and the same ratio over it.
    peer: str | None = None
    speed_up_over_peer: float | None = None
    # While running, above a process that has only imported PyTorch.
    peak_bytes: int | None = None
    file_bytes: int | None = None

    @property
    def is_kiln(self) -> bool:
        """Whether the back end is Kiln's engine."""
        return self.backend.partition("_")[0] == "kiln"

    @property
    def remarks(self) -> str:
        """The note, and whether cached files were reused."""
        return "; ".join(filter(None, [self.note, "reused: the compile time is an earlier run's" * self.reused]))

    def cell(self, column: str) -> str:
        """The text in one column of the printed table."""
        return self.cells()[COLUMNS.index(column)]

    def cells(self) -> list[str]:
        """The text in each column of the printed table."""

        def shown(value: float | None, unit: float = 1) -> str:
            return "" if value is None else figure(value / unit)

        return [
            self.backend,
            self.status,
            "" if self.error is None else f"{self.error:.0e}" if self.error else "0",
            *map(shown, (self.compile_seconds, self.median_ms, self.p10_ms, self.p90_ms, self.total_seconds)),
            shown(self.speed_up),
            shown(self.peak_bytes, 1e6),
            shown(self.file_bytes, 1e6),
        ]


@dataclass
class Results:
    model: str
    train: bool
    inputs: list[str]
    threads: int
    cpu: str
    rows: list[Row] = field(default_factory=list)
    # For each group, and each back end that ran in it, the milliseconds of each round's median call.
    groups: list[dict[str, list[float]]] = field(default_factory=list)

    def __getitem__(self, backend: str) -> Row:
        for row in self.rows:
            if row.backend == backend:
                return row
        raise InputError(f"This report has no row '{backend}'. It has: {', '.join(row.backend for row in self.rows)}.")

    def speed_ups(self, backend: str, over: str = BASELINE) -> list[float]:
        """The speed-up in each round. Two that ran in different groups are related through eager."""
        for group in reversed(self.groups):
            if backend in group and over in group:
                return [theirs / ours for theirs, ours in zip(group[over], group[backend], strict=False)]
        if BASELINE in (backend, over):
            raise InputError(f"'{over if backend == BASELINE else backend}' was not timed.")
        return [ours / theirs for ours, theirs in zip(self.speed_ups(backend), self.speed_ups(over), strict=False)]

    def speed_up(self, backend: str, over: str = BASELINE) -> float:
        """The other's median time over this one's."""
        ours, theirs = self[backend].median_ms, self[over].median_ms
        if ours is None or theirs is None:
            raise InputError(f"'{backend if ours is None else over}' was not timed.")
        return theirs / ours

    def in_order(self) -> list[Row]:
        """The rows that are right, from the fastest down, and then the rest."""
        return sorted(
            self.rows, key=lambda row: (row.status != "ok", row.status == "unavailable", row.median_ms or math.inf)
        )

    @property
    def ranking(self) -> list[str]:
        """The back ends that are right, from the fastest down."""
        return [row.backend for row in self.in_order() if row.status == "ok"]

    @property
    def fastest(self) -> str | None:
        """The fastest back end that is right, if any is."""
        return next(iter(self.ranking), None)

    @property
    def headline(self) -> str:
        """The fastest, against the next and against eager."""
        times = {name: time for name in self.ranking if (time := self[name].median_ms)}
        if not times:
            return "nothing has been timed"
        (name, best), *others = times.items()
        beside = [
            f"{other} takes {figure(time)} ms, {figure(time / best)} times as long"
            for place, (other, time) in enumerate(others)
            if place == 0 or other == BASELINE
        ]
        return "; ".join([f"fastest that is right: {name}, at {figure(best)} ms", *beside])

    @property
    def setting(self) -> str:
        """What was measured, on which inputs, threads and CPU."""
        work = "a training step" if self.train else "inference"
        return f"{work} on {', '.join(self.inputs)}; {self.threads} thread{'s' * (self.threads > 1)}; {self.cpu}"

    def to_dict(self) -> dict[str, Any]:
        """The report as values that JSON can hold."""
        facts: dict[str, Any] = dataclasses.asdict(self) | {"fastest": self.fastest}
        for row in facts["rows"]:  # JSON has no infinity
            row["error"] = row["error"] if row["error"] is not None and math.isfinite(row["error"]) else None
        return facts

    def __str__(self) -> str:
        table = [[*COLUMNS, "note"], *([*row.cells(), row.remarks] for row in self.in_order())]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        return "\n".join([f"{self.model}: {self.setting}", *lines, self.headline])
