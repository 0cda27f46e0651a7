"""A benchmark as one self-contained HTML page."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnx2mnn.converter.bench import report_text as text
from onnx2mnn.converter.bench.report import Benchmark
from onnx2mnn.converter.reports.pages import escaped, facts, page, table

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 950, 12, 200
_WIDEST_BAR = 40


def html_page(first: Benchmark) -> str:
    results = [first, *first.others]
    parts = [
        f"<h1>{escaped(first.model)}: {text.milliseconds(first.latency_ms)} ms</h1>",
        facts(text.setting(first)),
        "<h2>Calls</h2>",
        _table("models", text.MODEL_COLUMNS, map(text.model_cells, results)),
    ]
    for number, result in enumerate(results):
        parts += [f"<h2>Time along the graph of {escaped(result.model)}</h2>"]
        parts += [facts(("note", note) for note in result.notes)]
        if result.nodes:
            parts += _plot(result, f"nodes{number}")
            parts += [_table(f"ops{number}", text.OP_COLUMNS, text.op_cells(result)), "<br>"]
            parts += [_table(f"nodes{number}", text.NODE_COLUMNS, text.node_cells(result, result.nodes))]
    return page(f"Time: {first.model}", parts)


def _table(name: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return table(name, columns, ((False, cells) for cells in rows))


def _plot(result: Benchmark, rows_id: str) -> Iterator[str]:
    """A bar for each node, which links to its row, and a line for the share of the time that has passed."""
    rows, total = result.nodes, text.total_ms(result) or 1
    tallest, step = max(row.ms for row in rows) or 1, (_RIGHT - _LEFT) / len(rows)
    width = min(0.85 * step, _WIDEST_BAR)
    yield '<svg viewBox="0 0 1000 232" role="img" aria-label="Time along the graph">'
    for share in 0, 0.5, 1:
        y = _height(share)
        yield f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/><text x="{_RIGHT + 6}" y="{y + 4}">{share:.0%}</text>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{text.milliseconds(share * tallest)} ms</text>'
    points, passed = [f"{_LEFT},{_BOTTOM}"], 0.0
    for number, row in enumerate(rows):
        x, passed = _LEFT + step * (number + 0.5) - width / 2, passed + row.ms
        points.append(f"{_LEFT + step * (number + 1):.1f},{_height(passed / total)}")
        yield f'<a href="#{rows_id}-{number}" tabindex="-1">'
        yield f"<title>{escaped(row.node)}: {text.milliseconds(row.ms)} ms</title>"
        for kind, ms in ("all", row.ms), ("own", row.copy_ms):
            y = _height(ms / tallest)
            yield f'<rect class="{kind}" x="{x:.2f}" y="{y}" width="{width:.2f}" height="{_BOTTOM - y:.1f}"/>'
        yield "</a>"
    yield f'<polyline style="stroke: currentColor" points="{" ".join(points)}"/>'
    for x, kind, label in (_LEFT, "all", "arithmetic"), (_LEFT + 100, "own", "copies"):
        yield f'<rect class="{kind}" x="{x}" y="214" width="10" height="10"/><text x="{x + 15}" y="224">{label}</text>'
    yield f'<path stroke="currentColor" d="M{_LEFT + 180} 219h16"/><text x="{_LEFT + 201}" y="224">time so far</text>'
    yield f'<text x="{_RIGHT}" y="224" text-anchor="end">{text.total_text(result)}</text></svg>'


def _height(share: float) -> float:
    return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)
