"""Draws the page of a search: size against error beside the uniform settings, and each layer's width."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from onnx2mnn.converter.optimize.bit_widths import allocation
from onnx2mnn.converter.optimize.bit_widths.search import BitWidthSearch, MeasuredFile
from onnx2mnn.converter.reports.charts import BLUE, GREEN, GREY, ORANGE, RED, Chart, ChartAxis, Mark, Series
from onnx2mnn.converter.reports.pages import render_page
from onnx2mnn.transforms.backend.plan import HALF, WeightFormat

_MIB = 2**20
_UNIFORM = {"a scale for each channel": None, "blocks of 32": 32}


def render_search_page(search: BitWidthSearch, chosen: MeasuredFile) -> bytes:
    uniform = {
        name: [Mark(*search.measure_uniform(WeightFormat(bits, block)), str(bits)) for bits in range(2, 9)]
        for name, block in _UNIFORM.items()
    } | {"float16": [Mark(*search.measure_uniform(HALF), "16")]}
    notes = [("note", note.text) for note in search.job.notes if note.topic == "budget"]
    return render_page(
        "bit_widths.html",
        f"Size and error: {search.job.program.name}",
        summary=[("size", f"{chosen.size / _MIB:.2f} MiB"), *notes],
        errors=_draw_errors(search, chosen, uniform),
        widths=_draw_widths(chosen),
        layers=_describe_layers(search, chosen),
        uniform=[[m.label, name, f"{m.x / _MIB:.2f}", f"{m.y:.3g}"] for name, marks in uniform.items() for m in marks],
    )


def _describe_layers(search: BitWidthSearch, chosen: MeasuredFile) -> Iterator[list[str]]:
    squares = search.list_squared_errors(chosen)
    total = sum(squares.values())
    for number, (layer, form) in enumerate(chosen.choices.items(), 1):
        quantizer = search.statistics.quantizers.get(layer)
        size = quantizer.size(form) if quantizer else layer.values.size * layer.exact_bits // 8
        share = f"{squares[layer] / total:.1%}" if total and layer in squares else ""
        yield [str(number), layer.node, "x".join(map(str, layer.shape)), str(form), f"{size / 1024:.1f}", share]


def _estimate_other_budgets(search: BitWidthSearch, chosen: MeasuredFile) -> Iterator[Mark]:
    """Yield what the layers' costs predict, scaled to pass through the file that was measured."""
    size, square = allocation.predict_totals(search.costs, chosen.choices)
    for power in range(-8, 9) if square else ():
        choices = allocation.allocate_within(search.costs, search.statistics.work, square * 2.0**power)
        x, y = allocation.predict_totals(search.costs, choices)
        yield Mark(chosen.size + x - size, chosen.measured.error * math.sqrt(y / square))


def _draw_errors(search: BitWidthSearch, chosen: MeasuredFile, uniform: Mapping[str, list[Mark]]) -> Chart:
    budget, file = search.job.program.options.max_error, Mark(chosen.size, chosen.measured.error)
    every = [file, *(mark for marks in uniform.values() for mark in marks)]
    decades = max(2, min(4, math.ceil(-math.log10(max(min(budget or 1, *(mark.y for mark in every)), 1e-9)))))
    labels = {10.0**-n: {0: "≥", decades: "≤"}.get(n, "") + f"{10.0**-n:g}" for n in range(decades + 1)}
    largest = 1.04 * max(mark.x for mark in every)
    step = min(size for power in range(-4, 5) for n in (1, 2, 5) if (size := n * 10.0**power) * _MIB * 8 > largest)
    sizes = ChartAxis(largest, {n * step * _MIB: f"{n * step:g} MiB" for n in range(1, int(largest / _MIB / step) + 1)})
    series = [Series("this file, and estimates for other budgets", BLUE, [file], radius=6)]
    series.append(Series("", BLUE, list(_estimate_other_budgets(search, chosen)), "dashed"))
    names = [*(f"--weight-bits, {name}" for name in _UNIFORM), "--fp16"]
    series += [Series(*fields, "solid", 3) for fields in zip(names, (ORANGE, GREEN, GREY), uniform.values())]
    if budget:
        series.append(Series("", RED, [Mark(0, budget), Mark(largest, budget, f"budget {budget:g}")], "dashed"))
    return Chart("Size against error", sizes, ChartAxis(ticks=labels, decades=decades), series, bottom=330)


def _draw_widths(chosen: MeasuredFile) -> Chart:
    """Draw a bar for each layer, as wide as its share of the weights."""
    left, plain, in_int8 = 0, list[Mark](), list[Mark]()
    for number, (layer, form) in enumerate(chosen.choices.items()):
        bar = Mark(left, form.bits, "", f"layers-{number}", f"{layer.node}: {form}", 0.97 * layer.values.size)
        (in_int8 if form.int8 else plain).append(bar)
        left += layer.values.size
    series = [Series("", BLUE, plain), Series("runs in int8" * bool(in_int8), GREEN, in_int8)]
    bits = {float(n): f"{n} bits" for n in (2, 4, 8, 16)}
    caption = "layers in graph order, each as wide as its share of the weights"
    return Chart("The width of each layer", ChartAxis(max(left, 1)), ChartAxis(17, bits), series, caption, bottom=156)
