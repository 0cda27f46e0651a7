"""A verification as one self-contained HTML page. Names reach it only through `_text`."""

from __future__ import annotations

import base64
import hashlib
import html
import math
from collections.abc import Iterable, Sequence

from onnx2mnn.converter.reports import verify_text as text
from onnx2mnn.converter.verify.report import NodeError, Verification
from onnx2mnn.errors import printable

_STYLE = """
:root { color-scheme: light dark; --pass: #1a7f37; --fail: #d1242f; --unverified: #b07800 }
:root { --line: #8884; --all: #2f7bd8 }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 72em; margin: 1.5em auto; padding: 0 1.5em }
h1 { font-size: 1.3em; margin: 0 0 .4em } h2 { font-size: 1.05em; margin: 1.3em 0 .4em }
td { white-space: nowrap } h1, h2, td.long, dd, p { overflow-wrap: anywhere; white-space: normal } p { margin: .4em 0 }
.pass { color: var(--pass) } .fail { color: var(--fail) } .unverified { color: var(--unverified) }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1.2em; margin: 0 }
dt { opacity: .65 } dd { margin: 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2em .9em .2em 0; border-bottom: 1px solid var(--line) }
th button { all: unset; cursor: pointer; white-space: nowrap } th button:focus-visible { outline: auto }
th[aria-sort=ascending] button::after { content: " \\25b2" }
th[aria-sort=descending] button::after { content: " \\25bc" }
tr.fail { background: #d1242f14 } tr:target { outline: 2px solid var(--all) }
svg { width: 100% } svg text { font-size: 12px; fill: currentColor } .grid { stroke: var(--line) }
polyline { fill: none; stroke: var(--all); stroke-width: 1.6 } .all { fill: var(--all) } .own { fill: #e08a1e }
#first line { stroke: var(--fail); stroke-dasharray: 4 3 }
#first circle { fill: none; stroke: var(--fail); stroke-width: 2 }
#first text { fill: var(--fail) }
"""
_SCRIPT = """
const number = text => text === "inf" ? Infinity : Number(text);
const order = (a, b) => isNaN(number(a)) || isNaN(number(b)) ? a.localeCompare(b) : number(a) - number(b) || 0;
for (const head of document.querySelectorAll("th")) head.addEventListener("click", () => {
  const sign = head.getAttribute("aria-sort") === "descending" ? 1 : -1, body = head.closest("table").tBodies[0];
  for (const other of head.parentNode.cells) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const cell = row => row.cells[head.cellIndex].textContent;
  for (const row of [...body.rows].sort((a, b) => sign * order(cell(a), cell(b)))) body.append(row);
});
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 990, 30, 220
_DECADES = 8


def html_page(report: Verification) -> bytes:
    digest = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    verdict = {"pass": "Verified", "fail": "Failed", "unverified": "Could not verify"}[report.status]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        '<meta http-equiv="Content-Security-Policy" '
        f"content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'\">",
        f"<title>{verdict}: {_text(report.converted)}</title><style>{_STYLE}</style>",
        f'<h1><span class="{report.status}">{verdict}</span>:',
        f"{_text(report.model)} against {_text(report.converted)}</h1>",
        _facts(
            [
                *[("result", report.summary)] * (report.first_divergence is None),
                *text.setting(report),
                *(("note", note) for note in report.notes),
                *(("never exercised", part) for part in report.unexercised),
            ]
        ),
        *(f'<p class="unverified">Warning: {_text(warning)}</p>' for warning in report.warnings),
    ]
    if found := report.first_divergence:
        parts += [f"<h2>First divergence: {_text(found.node)} ({_text(found.operator)})</h2>"]
        parts += [_facts(text.divergence_facts(found))]
    if report.metrics:
        parts += ["<h2>Over all runs</h2>", _facts(text.metric_facts(report))]
    if report.losses:
        parts += ["<h2>In half precision</h2>", _facts(text.loss_facts(report))]
    if report.nodes:
        parts += ["<h2>Error along the graph</h2>", _plot(report)]
    checks = [(c.status == "fail", [c.run, *text.check_cells(c), c.problem]) for c in report.checks]
    parts += ["<h2>Outputs</h2>", _table("checks", ["run", *text.CHECK_COLUMNS, "problem"], checks)]
    if report.nodes:
        nodes = [(cells[-1] == text.FIRST, cells) for cells in text.node_cells(report)]
        parts += ["<h2>Nodes</h2>", _table("nodes", text.NODE_COLUMNS, nodes)]
    return "\n".join([*parts, f"<script>{_SCRIPT}</script></html>\n"]).encode()


def _text(value: object) -> str:
    return html.escape(printable(value))


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    return "<dl>" + "".join(f"<dt>{_text(name)}</dt><dd>{_text(value)}</dd>" for name, value in facts) + "</dl>"


def _table(name: str, columns: Sequence[str], rows: Iterable[tuple[bool, Sequence[str]]]) -> str:
    head = "".join(f"<th><button>{_text(column)}</button></th>" for column in columns)
    body = "\n".join(
        f'<tr id="{name}-{number}" class="{"fail" * bad}">' + "".join(map(_cell, cells)) + "</tr>"
        for number, (bad, cells) in enumerate(rows)
    )
    return f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _cell(content: str) -> str:
    """Only long cells may break anywhere: figures must stay whole."""
    return f'<td class="{"long" * (len(content) > 30)}">{_text(content)}</td>'


def _height(error: float) -> float:
    """A logarithmic scale, with no error at all on its floor and anything from 100% up on its ceiling."""
    decades = -math.log10(min(max(error, 10.0**-_DECADES), 1))
    return round(_TOP + (_BOTTOM - _TOP) * decades / _DECADES, 1)


def _plot(report: Verification) -> str:
    rows, found = report.nodes, report.first_divergence
    places = [round(_LEFT + (_RIGHT - _LEFT) * (number + 0.5) / len(rows), 1) for number in range(len(rows))]
    parts = []
    for decade in range(0, _DECADES + 1, 2):
        y, label = _height(10.0**-decade), f"1e-{decade}" if decade else "1"
        parts += [f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>']
        parts += [f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{label}</text>']
    inexact = [(x, row) for x, row in zip(places, rows) if row.error]  # shapes and indices would drag the line down
    parts += ['<polyline points="' + " ".join(f"{x},{_height(row.error)}" for x, row in inexact) + '"/>']
    parts += [_dot(number, x, row) for number, (x, row) in enumerate(zip(places, rows))]
    parts += [_mark(x, row, found.node) for x, row in zip(places, rows) if found and row.value == found.value]
    parts += [
        f'<rect class="all" x="{_LEFT}" y="239" width="16" height="2"/>',
        f'<text x="{_LEFT + 22}" y="244">error so far</text><circle class="own" cx="{_LEFT + 125}" cy="240" r="3"/>',
        f'<text x="{_LEFT + 134}" y="244">the node\'s own error</text>',
        f'<text x="{_RIGHT}" y="244" text-anchor="end">{len(rows):,} values, in graph order</text>',
    ]
    return '<svg viewBox="0 0 1000 252" role="img" aria-label="Error along the graph">' + "\n".join(parts) + "</svg>"


def _dot(number: int, x: float, row: NodeError) -> str:
    title = f"{row.node}: {text.figure(row.error)} so far, {text.figure(row.own_error)} its own"
    circle = (
        f'<circle class="own" cx="{x}" cy="{_height(row.own_error)}" r="2.5"><title>{_text(title)}</title></circle>'
    )
    return f'<a href="#nodes-{number}" tabindex="-1">{circle}</a>'


def _mark(x: float, row: NodeError, node: str) -> str:
    anchor = "end" if x > (_LEFT + _RIGHT) / 2 else "start"
    return (
        f'<g id="first"><line x1="{x}" x2="{x}" y1="{_TOP - 10}" y2="{_BOTTOM}"/>'
        f'<circle cx="{x}" cy="{_height(row.error)}" r="6"/>'
        f'<text x="{x}" y="14" text-anchor="{anchor}">{_text(node[-70:])}</text></g>'
    )
