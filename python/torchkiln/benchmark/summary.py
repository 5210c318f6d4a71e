"""Kiln's speed-up over the fastest peer, across models."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln._files import replacing
from torchkiln.benchmark.results import Results, figure

COLUMNS = ("model", "speed-up", "ms", "fastest peer", "its ms")


@dataclass
class Summary:
    # One of the engine's own back ends.
    backend: str
    reports: list[Results]

    @property
    def title(self) -> str:
        return f"{self.backend} against the fastest peer that is right"

    @property
    def speed_ups(self) -> list[float]:
        return [ratio for report in self.reports if (ratio := report[self.backend].speed_up_over_peer)]

    @property
    def geometric_mean(self) -> float | None:
        return statistics.geometric_mean(self.speed_ups) if self.speed_ups else None

    def _cells_of(self, report: Results) -> list[str]:
        row = report[self.backend]
        if row.peer is None or row.speed_up_over_peer is None:
            return [report.model, row.status, "", "", ""]
        ours, theirs = row.cell("median ms"), report[row.peer].cell("median ms")
        return [report.model, figure(row.speed_up_over_peer), ours, row.peer, theirs]

    def table(self) -> list[list[str]]:
        """For `COLUMNS`. A model that Kiln got wrong is left out of the mean, and the label then says so."""
        rows = [self._cells_of(report) for report in self.reports]
        if self.geometric_mean is None or len(rows) == 1:
            return rows
        share = f" of {len(self.speed_ups)} out of {len(rows)}" if len(self.speed_ups) < len(rows) else ""
        return [*rows, [f"geometric mean{share}", figure(self.geometric_mean), "", "", ""]]

    def to_dict(self) -> dict[str, Any]:
        rows = [(report.model, report[self.backend]) for report in self.reports]
        models = [{"model": m, "status": r.status, "peer": r.peer, "speed_up": r.speed_up_over_peer} for m, r in rows]
        return {"backend": self.backend, "geometric_mean": self.geometric_mean, "models": models}


def summarize(reports: Sequence[Results]) -> list[Summary]:
    summaries: dict[str, Summary] = {}
    for report in reports:
        for row in report.rows:
            if row.is_kiln and row.status != "unavailable":
                summaries.setdefault(row.backend, Summary(row.backend, [])).reports.append(report)
    return list(summaries.values())


def save_json(reports: Sequence[Results], path: Path) -> None:
    facts = {"reports": [r.to_dict() for r in reports], "summaries": [s.to_dict() for s in summarize(reports)]}
    with replacing(path) as file:
        file.write(json.dumps(facts, indent=2).encode() + b"\n")
