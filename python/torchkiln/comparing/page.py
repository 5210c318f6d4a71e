"""Reports as one HTML page that needs no script and no other file."""

from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path

from torchkiln._files import replacing
from torchkiln.comparing import summary
from torchkiln.comparing.report import COLUMNS, Report, Row

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Runtimes compared</title>
<style>
:root { color-scheme: light dark; --bar: #8493a5; --best: #d9661f; --bad: #d43c3c; --rule: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 74rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2.5rem 0 0; overflow-wrap: anywhere }
h3 { font-size: 1em; margin: .6rem 0 .3rem; grid-column: 1 / -1 }
p { margin: .2rem 0; opacity: .8 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(20rem, 1fr)); gap: 0 2rem }
.chart { display: grid; grid-template-columns: max-content 1fr; gap: 2px .6rem; align-content: start; font-size: 13px }
.bar { display: inline-block; height: .9em; min-width: 1px; margin-right: .4em; background: var(--bar) }
.best { background: var(--best) }
.scrolls { overflow-x: auto; margin-top: 1rem }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; width: 100% }
th, td { padding: .2rem .5rem; border-bottom: 1px solid var(--rule); text-align: right; white-space: nowrap }
:is(th, td):is(:nth-child(-n+2), :last-child) { text-align: left }
td:last-child { white-space: normal; min-width: 14rem }
.bad td:nth-child(2) { color: var(--bad); font-weight: 600 }
</style>
<h1>Runtimes compared</h1>
<p>Each is checked against PyTorch eager, and the charts show only those that match it.</p>
"""


def _chart(title: str, report: Report, column: str, measure: Callable[[Row], float | None]) -> str:
    rows = [(row, value) for row in report.in_order() if row.status == "ok" and (value := measure(row)) is not None]
    most = max((value for _, value in rows), default=0) or 1
    bars = (
        f'<span>{escape(row.backend)}</span><span><span class="bar{" best" * (row.backend == report.fastest)}" '
        f'style="width: {75 * value / most:.1f}%"></span>{row.cell(column)}</span>'
        for row, value in rows
    )
    return f'<div class="chart"><h3>{title}</h3>{"".join(bars)}</div>'


def _table_row(tag: str, cells: Sequence[str], is_bad: bool = False) -> str:
    return (
        ('<tr class="bad">' if is_bad else "<tr>") + "".join(f"<{tag}>{escape(c)}</{tag}>" for c in cells) + "</tr>\n"
    )


def _section(report: Report) -> str:
    charts = (
        _chart("Speed-up over eager", report, "speed-up", lambda row: row.speed_up),
        _chart("Seconds to the first result", report, "compile s", lambda row: row.compile_seconds),
        _chart("Peak memory, MB", report, "MB", lambda row: row.peak_bytes),
    )
    rows = (_table_row("td", [*r.cells(), r.remarks], r.status not in ("ok", "unavailable")) for r in report.in_order())
    return (
        f"<h2>{escape(report.model)}</h2>\n<p>{escape(report.setting)}</p>\n"
        f'<div class="charts">{"".join(charts)}</div>\n'
        f'<div class="scrolls"><table>\n{_table_row("th", [*COLUMNS, "note"])}{"".join(rows)}</table></div>\n'
    )


def _overview(found: summary.Summary) -> str:
    rows = "".join(_table_row("td", cells) for cells in found.table())
    return f"<h2>{escape(found.title)}</h2>\n<table>{_table_row('th', summary.COLUMNS)}{rows}</table>\n"


def save_html(reports: Sequence[Report], path: Path) -> None:
    with replacing(path) as file:
        file.write(
            (
                _HEAD
                + "".join(map(_overview, summary.summarize(reports)))
                + "".join(map(_section, reports))
                + "</html>\n"
            ).encode(errors="replace")
        )
