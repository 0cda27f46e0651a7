"""A verification as one self-contained HTML page."""

from __future__ import annotations

import math

from onnx2mnn.converter.reports.pages import escaped, facts, page, table
from onnx2mnn.converter.reports.text import figure
from onnx2mnn.converter.verify import report_text as text
from onnx2mnn.converter.verify.report import NodeError, Verification

_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 990, 30, 220
_DECADES = 8


def html_page(report: Verification) -> bytes:
    verdict = {"pass": "Verified", "fail": "Failed", "unverified": "Could not verify"}[report.status]
    parts = [
        f'<h1><span class="{report.status}">{verdict}</span>:',
        f"{escaped(report.model)} against {escaped(report.converted)}</h1>",
        facts(
            [
                *[("result", report.summary)] * (report.first_divergence is None),
                *text.setting(report),
                *(("note", note) for note in report.notes),
                *(("never exercised", part) for part in report.unexercised),
            ]
        ),
        *(f'<p class="unverified">Warning: {escaped(warning)}</p>' for warning in report.warnings),
    ]
    if found := report.first_divergence:
        parts += [f"<h2>First divergence: {escaped(found.node)} ({escaped(found.operator)})</h2>"]
        parts += [facts(text.divergence_facts(found))]
    if report.metrics:
        parts += ["<h2>Over all runs</h2>", facts(text.metric_facts(report))]
    if report.losses:
        parts += ["<h2>In half precision</h2>", facts(text.loss_facts(report))]
    if report.nodes:
        parts += ["<h2>Error along the graph</h2>", _plot(report)]
    checks = [(c.status == "fail", [c.run, *text.check_cells(c), c.problem]) for c in report.checks]
    parts += ["<h2>Outputs</h2>", table("checks", ["run", *text.CHECK_COLUMNS, "problem"], checks)]
    if report.nodes:
        nodes = [(cells[-1] == text.FIRST, cells) for cells in text.node_cells(report)]
        parts += ["<h2>Nodes</h2>", table("nodes", text.NODE_COLUMNS, nodes)]
    return page(f"{verdict}: {report.converted}", parts).encode()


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
    title = f"{row.node}: {figure(row.error)} so far, {figure(row.own_error)} its own"
    circle = (
        f'<circle class="own" cx="{x}" cy="{_height(row.own_error)}" r="2.5"><title>{escaped(title)}</title></circle>'
    )
    return f'<a href="#nodes-{number}" tabindex="-1">{circle}</a>'


def _mark(x: float, row: NodeError, node: str) -> str:
    anchor = "end" if x > (_LEFT + _RIGHT) / 2 else "start"
    return (
        f'<g id="first"><line x1="{x}" x2="{x}" y1="{_TOP - 10}" y2="{_BOTTOM}"/>'
        f'<circle cx="{x}" cy="{_height(row.error)}" r="6"/>'
        f'<text x="{x}" y="14" text-anchor="{anchor}">{escaped(node[-70:])}</text></g>'
    )
