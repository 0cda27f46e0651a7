"""Renders a benchmark as one self-contained HTML page."""

from __future__ import annotations

from onnx2mnn.converter.bench import report_text as text
from onnx2mnn.converter.bench.report import Benchmark
from onnx2mnn.converter.reports.charts import BLUE, GREY, ORANGE, Chart, ChartAxis, Mark, Series
from onnx2mnn.converter.reports.pages import render_page


def render_html(first: Benchmark) -> bytes:
    results = [first, *first.others]
    calls = map(text.format_model_cells, results)
    return render_page("bench.html", f"Time: {first.model}", results=results, calls=calls, text=text, draw_times=_draw)


def _draw(result: Benchmark, table: str) -> Chart:
    """Draw a bar for each node, which links to its row, and a line for the share of the time that has passed."""
    tallest, total = max(row.ms for row in result.nodes) or 1, text.sum_ms(result) or 1
    width, bars, copies, passed = min(0.85, len(result.nodes) / 22), list[Mark](), list[Mark](), [Mark(0, 0)]
    for number, row in enumerate(result.nodes):
        title = f"{row.node}: {text.format_ms(row.ms)} ms"
        bars.append(Mark(number + 0.5 - width / 2, row.ms, "", f"{table}-{number}", title, width))
        copies += [bars[-1]._replace(y=row.copy_ms, link="")] if row.copy_ms else []
        passed.append(Mark(number + 1, passed[-1].y + row.ms / total * tallest))
    series = [Series("arithmetic", BLUE, bars), Series("copies", ORANGE, copies)]
    series.append(Series("time so far, up to 100%", GREY, passed, "solid"))
    times = ChartAxis(tallest, {share * tallest: f"{text.format_ms(share * tallest)} ms" for share in (0, 0.5, 1)})
    return Chart("Time along the graph", ChartAxis(len(bars)), times, series, text.format_total(result))
