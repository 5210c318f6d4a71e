"""Reports as one HTML page that needs no script and no other file."""

from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path

from torchkiln._files import replacing
from torchkiln.benchmark import summary
from torchkiln.benchmark.results import COLUMNS, Results, Row

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Runtimes compared</title>
<style>
:root { color-scheme: light dark; --bar: #8d9bad; --kiln: #e0702a; --bad: #c62828; --link: #1c5fb0; --rule: #8884 }
@media (prefers-color-scheme: dark) { :root { --bar: #64748b; --bad: #ff8078; --link: #8ab8f5 } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: .3rem }
h2 { font-size: 1.25em; margin: 2.5rem 0 .2rem; padding-top: 1rem; border-top: 1px solid var(--rule) }
h3 { font-size: 14px; margin: 1rem 0 .3rem; grid-column: 1 / -1 }
h2, p, a, li { overflow-wrap: anywhere }
p, .faint { color: color-mix(in srgb, currentColor 70%, transparent) }
p { margin: .2rem 0 }
a { color: var(--link); text-decoration: none }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr)); gap: 0 2.5rem }
.chart, table, details { font-size: 13px; font-variant-numeric: tabular-nums }
.chart { display: grid; grid-template-columns: fit-content(45%) 1fr auto; gap: 2px .6rem; align-content: start;
  align-items: center; overflow-wrap: anywhere }
.chart > :nth-child(3n + 1) { text-align: right; white-space: nowrap }
.track { position: relative; height: 1em }
.bar { display: block; height: 100%; min-width: 1px; border-radius: 2px; background: var(--bar) }
.bar.kiln { background: var(--kiln) }
.even { position: absolute; top: -.3em; bottom: -.3em; border-left: 1px solid }
.scrolls { overflow-x: auto; margin: 1rem 0 .5rem }
table { border-collapse: collapse; width: 100% }
th, td { padding: .25rem .5rem; border-bottom: 1px solid var(--rule); text-align: right; white-space: nowrap }
th { vertical-align: bottom }
th:first-child, td:first-child { position: sticky; left: 0; z-index: 1; padding-left: 0; background: Canvas }
th:first-child, td:first-child, .text { text-align: left }
.wraps { white-space: normal; overflow-wrap: anywhere; min-width: 8rem }
.note { min-width: 17rem }
.wide { width: 35%; min-width: 5rem }
th a { display: block; min-width: 5.5rem; white-space: normal }
.best { font-weight: 700; background: color-mix(in srgb, var(--kiln) 22%, transparent) }
.bad { color: var(--bad); font-weight: 600 }
summary { cursor: pointer }
</style>
<h1>Runtimes compared</h1>
<p>Each is checked against PyTorch eager. The charts show only those that match it, with Kiln's engine in orange.</p>
"""


def _cell(text: str, classes: str = "", tag: str = "td") -> str:
    return f'<{tag} class="{classes}">{escape(text)}</{tag}>' if classes else f"<{tag}>{escape(text)}</{tag}>"


def _table(rows: Iterable[Iterable[str]]) -> str:
    """Of cells that are already HTML."""
    lines = "".join(f"<tr>{''.join(cells)}</tr>\n" for cells in rows)
    return f'<div class="scrolls"><table>\n{lines}</table></div>\n'


def _link(reports: Sequence[Results], report: Results) -> str:
    place = next(place for place, other in enumerate(reports) if other is report)
    return f'<a href="#model-{place}">{escape(report.model).replace(":", ":<wbr>")}</a>'


def _bar(value: float, most: float, is_kiln: bool, marks_one: bool) -> str:
    even = f'<span class="even" style="left: {100 / most:.1f}%"></span>' * marks_one
    bar = f'<span class="bar{" kiln" * is_kiln}" style="width: {100 * value / most:.1f}%"></span>'
    return f'<div class="track">{bar}{even}</div>'


def _chart(title: str, report: Results, column: str, measure: Callable[[Row], float | None]) -> str:
    rows = [(row, value) for row in report.in_order() if row.status == "ok" and (value := measure(row)) is not None]
    most = max((value for _, value in rows), default=0) or 1
    bars = (
        _cell(row.backend, tag="span")
        + _bar(value, most, row.is_kiln, column == "speed-up")
        + _cell(row.cell(column), tag="span")
        for row, value in rows
    )
    return f'<div class="chart"><h3>{title}</h3>{"".join(bars)}</div>\n'


def _status_class(row: Row) -> str:
    return {"ok": "", "unavailable": "faint"}.get(row.status, "bad")


def _section(place: int, report: Results) -> str:
    charts = (
        _chart("Speed-up over eager", report, "speed-up", lambda row: row.speed_up),
        _chart("Seconds to the first result", report, "compile s", lambda row: row.compile_seconds),
        _chart("Peak memory, MB", report, "MB", lambda row: row.peak_bytes),
    )
    rows = [[_cell(name, "text" * (name in ("status", "note")), "th") for name in (*COLUMNS, "note")]]
    absent = []
    for row in report.in_order():
        if row.status == "unavailable":
            absent.append(_cell(f"{row.backend}: {row.note}", tag="li"))
            continue
        name, status, *figures = row.cells()
        note = _cell(row.remarks, "text wraps note faint")
        rows.append([_cell(name), _cell(status, f"text {_status_class(row)}"), *map(_cell, figures), note])
    return (
        f'<h2 id="model-{place}">{escape(report.model)}</h2>\n<p>{escape(report.setting)}</p>\n'
        f"<p><strong>{escape(report.headline)}</strong></p>\n"
        f'<div class="charts">{"".join(charts)}</div>\n{_table(rows)}'
        + f"<details><summary>{len(absent)} unavailable</summary><ul>{''.join(absent)}</ul></details>\n"
        * bool(absent)
    )


def _overview(found: summary.Summary, reports: Sequence[Results]) -> str:
    most = max([1, *found.speed_ups])
    ratios = [*(report[found.backend].speed_up_over_peer for report in found.reports), found.geometric_mean]
    links = [_link(reports, report) for report in found.reports]
    model, speed_up, *rest = (_cell(name, tag="th") for name in summary.COLUMNS)
    rows = [[model, speed_up, '<th class="wide"></th>', *rest]]
    for place, ((label, ratio, *others), value) in enumerate(zip(found.table(), ratios, strict=False)):
        name = links[place] if place < len(links) else _cell(label, tag="b")
        bar = _bar(value, most, True, True) if value else ""
        rows.append(
            [
                f'<td class="wraps">{name}</td>',
                _cell(ratio, "" if value else "bad"),
                f"<td>{bar}</td>",
                *map(_cell, others),
            ]
        )
    return f"<h2>{escape(found.title)}</h2>\n<p>Past the line, Kiln is the faster.</p>\n{_table(rows)}"


def _grid(reports: Sequence[Results]) -> str:
    def cell(report: Results, backend: str) -> str:
        row = next((row for row in report.rows if row.backend == backend), Row(backend, "unavailable"))
        if row.status != "ok":
            return _cell(row.status, _status_class(row))
        return _cell(row.cell("speed-up"), "best" * (backend == report.fastest))

    names = dict.fromkeys(row.backend for report in reports for row in report.in_order() if row.status != "unavailable")
    head = [_cell("back end", tag="th"), *(f"<th>{_link(reports, report)}</th>" for report in reports)]
    rows = ([_cell(name), *(cell(report, name) for report in reports)] for name in names)
    return f"<h2>Speed-up over eager</h2>\n<p>The fastest for each model is marked.</p>\n{_table([head, *rows])}"


def save_html(reports: Sequence[Results], path: Path) -> None:
    parts = [
        _HEAD,
        *(_overview(found, reports) for found in summary.summarize(reports)),
        _grid(reports) if len(reports) > 1 else "",
        *(_section(place, report) for place, report in enumerate(reports)),
        "</html>\n",
    ]
    with replacing(path) as file:
        file.write("".join(parts).encode(errors="replace"))
