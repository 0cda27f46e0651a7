"""Renders a verification as one self-contained HTML page."""

from __future__ import annotations

from onnx2mnn.converter.reports.charts import BLUE, ORANGE, RED, Chart, ChartAxis, Mark, Series
from onnx2mnn.converter.reports.pages import render_page
from onnx2mnn.converter.reports.text import format_figure
from onnx2mnn.converter.verify import report_text as text
from onnx2mnn.converter.verify.report import Verification

_ERRORS = ChartAxis(ticks={10.0**-decade: f"1e-{decade}" if decade else "1" for decade in range(0, 9, 2)}, decades=8)


def render_html(report: Verification) -> bytes:
    verdict = {"pass": "Verified", "fail": "Failed", "unverified": "Could not verify"}[report.status]
    setting = [("result", report.summary)] * (report.first_divergence is None) + text.describe_setup(report)
    setting += [("note", note) for note in report.notes] + [("never exercised", part) for part in report.unexercised]
    nodes = text.format_node_cells(report)
    first = [number for number, cells in enumerate(nodes) if cells[-1] == text.FIRST]
    values = {"report": report, "verdict": verdict, "text": text, "setting": setting, "nodes": nodes, "first": first}
    return render_page("verify.html", f"{verdict}: {report.converted}", errors=nodes and _draw_errors(report), **values)


def _draw_errors(report: Verification) -> Chart:
    so_far, own, first, found = list[Mark](), list[Mark](), list[Mark](), report.first_divergence
    for number, row in enumerate(report.nodes):
        x = number + 0.5
        title = f"{row.node}: {format_figure(row.error)} so far, {format_figure(row.own_error)} its own"
        so_far += [Mark(x, row.error)] if row.error else []  # shapes and indices would drag the line down
        own.append(Mark(x, row.own_error, link=f"nodes-{number}", title=title))
        if found and row.value == found.value:
            first = [Mark(x, 0), Mark(x, row.error), Mark(x, 1, found.node[-70:])]
    series = [Series("error so far", BLUE, so_far, "solid"), Series("the node's own error", ORANGE, own, radius=2.5)]
    series += [Series("", RED, first, "dashed", id="first"), Series("", RED, first[1:2], radius=5)] if first else []
    return Chart("Error along the graph", ChartAxis(len(own)), _ERRORS, series, f"{len(own):,} values, in graph order")
