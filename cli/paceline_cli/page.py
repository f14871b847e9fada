"""One HTML page with tables and plots inline. It loads nothing and runs no script."""

import math
import re
from collections.abc import Mapping, Sequence
from html import escape

from paceline_cli.explain import Finding

Series = Mapping[str, Sequence[tuple[float, float]]]
"""Seconds since the start, and values, by legend."""

Rows = Sequence[Mapping[str, str]]
"""Each has its cells by heading."""

MAX_LINES = 8
_UNITS = {"d": 86400, "h": 3600, "m": 60}
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555", "#8c564b"]
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1, dt, dd, figure { overflow-wrap: anywhere }
dt { font-weight: 600 } dd { margin: 0 0 .6em; white-space: pre-wrap }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 1.5em }
figure { margin: 0 0 1.5em } figcaption { font-weight: 600 }
h2 { font-size: 1em; margin: 0 } section { overflow-x: auto }
table { border-collapse: collapse; margin-bottom: 1.5em }
th, td { text-align: left; padding: .2em 1.5em .2em 0; border-bottom: 1px solid #ddd }
.number { text-align: right; font-variant-numeric: tabular-nums }
main:has(> :only-child) { grid-template-columns: minmax(0, 640px) }
small { margin-right: 1em; display: inline-block }
svg text { font-size: 11px; fill: #555 } polyline { fill: none; stroke-width: 1.5 }
"""


def render(
    name: str,
    findings: Sequence[Finding],
    plots: Mapping[str, Series] | None,
    tables: Mapping[str, Rows] | None = None,
) -> str:
    facts = "".join(f"<dt>{escape(f.topic)}</dt><dd>{escape(f.text)}</dd>" for f in findings)
    figures = "".join(_figure(title, series) for title, series in (plots or {}).items())
    nothing = "<p>There are no plots: nothing was reported, or it is no longer kept.</p>"
    listed = "".join(_table(title, rows) for title, rows in (tables or {}).items() if rows)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(name)}</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{_STYLE}</style><h1>{escape(name)}</h1><dl>{facts}</dl>"
        f"<main>{figures or nothing * (plots is not None)}</main>{listed}</html>\n"
    )


def _table(title: str, rows: Rows) -> str:
    numeric = {key for key in rows[0] if all(re.fullmatch(r"[-+\d.,e]+", r[key]) for r in rows)}

    def line(tag: str, row: Mapping[str, str]) -> str:
        kinds = (" class=number" * (key in numeric) for key in row)
        pairs = zip(kinds, row.values(), strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{escape(cell)}</{tag}>' for kind, cell in pairs)}</tr>"

    lines = line("th", {key: key for key in rows[0]}), *(line("td", row) for row in rows)
    return f"<section><h2>{escape(title)}</h2><table>{''.join(lines)}</table></section>"


def _figure(title: str, series: Series) -> str:
    finite = {name: [p for p in points if math.isfinite(p[1])] for name, points in series.items()}
    if not (points := [point for line in finite.values() for point in line]):
        return ""
    right = max(x for x, _ in points) or 1
    low, high = min(0, *(y for _, y in points)), max(y for _, y in points)
    high = high if high > low else low + 1
    unit, size = next((each for each in _UNITS.items() if right >= 2 * each[1]), ("s", 1))
    parts = []
    for part in (0, 0.5, 1):
        y, x = 150 - 140 * part, 50 + 280 * part
        parts.append(f'<line x1="50" x2="330" y1="{y}" y2="{y}" stroke="#ddd"/>')
        parts.append(
            f'<text x="46" y="{y + 4}" text-anchor="end">{low + (high - low) * part:.3g}</text>'
        )
        parts.append(
            f'<text x="{x}" y="168" text-anchor="middle">{right * part / size:.3g}{unit}</text>'
        )
    keys = []
    for n, (name, line) in enumerate(finite.items()):
        colour = _COLOURS[n] if n < MAX_LINES else "#ccc"
        xy = (
            f"{50 + 280 * x / right:.1f},{150 - 140 * (y - low) / (high - low):.1f}"
            for x, y in line
        )
        parts.append(f'<polyline stroke="{colour}" points="{" ".join(xy)}"/>')
        if name and n < MAX_LINES:
            keys.append(f'<small style="color:{colour}">{escape(name)}</small> ')
    if len(finite) > MAX_LINES:
        keys.append(f"<small>and {len(finite) - MAX_LINES} more</small>")
    svg = f'<svg viewBox="-20 0 375 175" role="img" aria-label="{escape(title)}">'
    svg += f"{''.join(parts)}</svg>"
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}{''.join(keys)}</figure>"
