"""Draws the manual's chart from `kiln compare --json` files: chart.py OUT.svg TITLE=FILE.json ..."""

import html
import json
import sys
from pathlib import Path

_LABELS, _PANEL, _ROW, _TOP = 170, 290, 24, 44
_COLOUR = "#c2571a"
_FONT = 'font-family="sans-serif" font-size="13"'


def _text(x: float, y: float, words: str, extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {extra}>{html.escape(words)}</text>'


def main(output: str, *panels: str) -> None:
    columns = {}
    for title, _, path in (panel.rpartition("=") for panel in panels):
        summary = json.loads(Path(path).read_text())["summaries"][0]
        ratios = {entry["model"].partition(":")[2]: entry["speed_up"] for entry in summary["models"]}
        columns[title] = ratios | {"geometric mean": summary["geometric_mean"]}
    names = list(next(iter(columns.values())))
    scale = (_PANEL - 60) / max(max(ratios.values()) for ratios in columns.values())
    width, bottom = _LABELS + _PANEL * len(columns), _TOP + _ROW * len(names)
    parts = [f'<rect width="{width}" height="{bottom + 30}" fill="white"/>']
    parts += [_text(_LABELS - 10, _TOP + _ROW * row + 14, name, 'text-anchor="end"') for row, name in enumerate(names)]
    for place, (title, ratios) in enumerate(columns.items()):
        left = _LABELS + _PANEL * place
        parts.append(_text(left, 26, title, 'font-weight="bold"'))
        for row, name in enumerate(names):
            top, length = _TOP + _ROW * row, scale * ratios[name]
            fill = "#6b2d0a" if name == names[-1] else _COLOUR
            parts.append(f'<rect x="{left}" y="{top}" width="{length:.0f}" height="18" fill="{fill}"/>')
            parts.append(_text(left + max(length, scale) + 6, top + 14, f"{ratios[name]:.2f}"))
        parts.append(f'<path d="M{left + scale:.0f} {_TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="3 3"/>')
        parts.append(_text(left + scale, bottom + 16, "fastest peer", 'text-anchor="middle"'))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" {_FONT}>'
    Path(output).write_text("\n".join([opening, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
