"""The manual's chart: a panel of bars for each set of speed-ups."""

import html
import itertools
from collections.abc import Iterator, Mapping

_COLUMNS, _LABELS, _BARS, _ROW, _TITLE, _MARGIN = 2, 190, 240, 22, 40, 30


def _text(x: float, y: float, words: str, extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {extra}>{html.escape(words)}</text>'


def _panel(title: str, ratios: Mapping[str, float], left: int, top: int, scale: float) -> Iterator[str]:
    yield _text(left, top + 26, title, 'font-weight="bold"')
    for row, (label, ratio) in enumerate(ratios.items()):
        y, fill = top + _TITLE + _ROW * row, "#6b2d0a" if row == len(ratios) - 1 else "#c2571a"
        yield _text(left - 10, y + 13, label, 'text-anchor="end"')
        yield f'<rect x="{left}" y="{y}" width="{scale * ratio:.0f}" height="17" fill="{fill}"/>'
        yield _text(left + scale * max(ratio, 1) + 6, y + 13, f"{ratio:.2f}")
    line = f"M{left + scale:.0f} {top + _TITLE - 5}v{_ROW * len(ratios) + 5}"
    yield f'<path d="{line}" stroke="#222" stroke-dasharray="3 3"/>'


def draw(panels: Mapping[str, Mapping[str, float]], machine: str) -> str:
    """Each panel ends with its mean. All have the same scale."""
    scale = (_BARS - 45) / max([1, *(ratio for ratios in panels.values() for ratio in ratios.values())])
    width, top, remaining = _COLUMNS * (_LABELS + _BARS), 0, iter(panels.items())
    parts: list[str] = []
    while row := list(itertools.islice(remaining, _COLUMNS)):
        for column, (title, ratios) in enumerate(row):
            parts += _panel(title, ratios, _LABELS + column * (_LABELS + _BARS), top, scale)
        top += _TITLE + _ROW * max(len(ratios) for _, ratios in row)
    caption = f"Speed-up over the fastest right peer (dashed line). {machine}." if panels else "Not measured."
    size = f'width="{width}" height="{top + _MARGIN + 10}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
            f'<rect {size} fill="white"/>',
            *parts,
            _text(width / 2, top + _MARGIN - 4, caption, 'text-anchor="middle" font-size="12"'),
            "</svg>\n",
        ]
    )
