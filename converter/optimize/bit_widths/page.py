"""The page of a search: size against error beside the uniform settings, and the width of each layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnx2mnn.converter.optimize.bit_widths import allocation
from onnx2mnn.converter.optimize.bit_widths.search import BitWidthSearch, Trial
from onnx2mnn.converter.reports.pages import escaped, facts, page, table
from onnx2mnn.transforms.backend.plan import WeightFormat

_UNIFORM = {"a scale for each channel": None, "blocks of 32": 32}
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 980, 16, 330
_BLUE, _ORANGE, _GREEN, _RED, _GREY = "#2f7bd8", "#e08a1e", "#1a9f57", "#d1242f", "#888"


class Point(NamedTuple):
    size: int
    error: float
    label: str = ""


def budget_page(title: str, search: BitWidthSearch, chosen: Trial) -> bytes:
    uniform = {
        name: [Point(*search.uniform(WeightFormat(bits, block)), str(bits)) for bits in range(2, 9)]
        for name, block in _UNIFORM.items()
    }
    uniform["float16"] = [Point(*search.uniform(WeightFormat(16)), "16")]
    notes = [note.text for note in search.job.notes if note.topic == "budget"]
    rows = [(name, point) for name, points in uniform.items() for point in points]
    parts = [
        f"<h1>Size and error: {escaped(title)}</h1>",
        facts([("size", f"{chosen.size / 2**20:.2f} MiB"), *(("note", text) for text in notes)]),
        "<h2>Size against error, on the held-out samples</h2>",
        _plot(search, chosen, uniform, search.job.program.options.max_error),
        "<h2>The width of each layer</h2>",
        _widths(chosen),
        table(
            "layers",
            ["number", "node", "shape", "stored as", "KiB", "share of the squared error"],
            _layers(search, chosen),
        ),
        "<h2>One width for all, without samples</h2>",
        table(
            "uniform",
            ["bits", "scales", "MiB", "error"],
            [(False, [x.label, name, f"{x.size / 2**20:.2f}", f"{x.error:.3g}"]) for name, x in rows],
        ),
    ]
    return page(f"Size and error: {title}", parts).encode()


def _layers(search: BitWidthSearch, chosen: Trial) -> list[tuple[bool, list[str]]]:
    squares = search.squares(chosen)
    total, rows = sum(squares.values()), []
    for number, (layer, form) in enumerate(chosen.choices.items(), 1):
        rounder = search.statistics.rounders.get(layer)
        size = rounder.size(form) if rounder else layer.values.size * layer.exact_bits // 8
        share = f"{squares[layer] / total:.1%}" if total and layer in squares else ""
        rows.append(
            (False, [str(number), layer.node, "x".join(map(str, layer.shape)), str(form), f"{size / 1024:.1f}", share])
        )
    return rows


def _estimates(search: BitWidthSearch, chosen: Trial) -> list[Point]:
    """What other budgets would give, by the layers' costs, scaled to pass through the file that was measured."""
    if not search.costs:
        return []
    size, square = allocation.predicted(search.costs, chosen.choices)
    allowances = [square * 2.0**power for power in range(-8, 9)] if square else []
    choices = (allocation.within(search.costs, search.statistics.work, allowance) for allowance in allowances)
    others = (allocation.predicted(search.costs, other) for other in choices)
    return [Point(chosen.size + x - size, chosen.measured.error * math.sqrt(y / square)) for x, y in others]


def _plot(search: BitWidthSearch, chosen: Trial, uniform: dict[str, list[Point]], budget: float | None) -> str:
    errors = [chosen.measured.error, budget or 1, *(point.error for points in uniform.values() for point in points)]
    decades = max(2, min(4, math.ceil(-math.log10(max(min(errors), 1e-9)))))
    largest = 1.04 * max(chosen.size, *(point.size for points in uniform.values() for point in points))

    def x(size: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * min(size / largest, 1), 1)

    def y(error: float) -> float:
        return round(_TOP - (_BOTTOM - _TOP) * math.log10(min(max(error, 10.0**-decades), 1)) / decades, 1)

    def line(points: Sequence[Point], style: str) -> str:
        places = " ".join(f"{x(point.size)},{y(point.error)}" for point in points)
        return f'<polyline points="{places}" style="fill:none;stroke-width:1.6;{style}"/>'

    parts = []
    for decade in range(decades + 1):
        parts += [line([Point(0, 10.0**-decade), Point(int(largest), 10.0**-decade)], "stroke:#8884")]
        parts += [
            _label(
                _LEFT - 6, y(10.0**-decade) + 4, {0: "≥", decades: "≤"}.get(decade, "") + f"{10.0**-decade:g}", "end"
            )
        ]
    step = min(
        (
            size
            for power in range(-4, 5)
            for size in (10.0**power, 2 * 10.0**power, 5 * 10.0**power)
            if size * 2**20 * 8 > largest
        ),
        default=largest,
    )
    parts += [
        _label(x(n * step * 2**20), _BOTTOM + 18, f"{n * step:g} MiB")
        for n in range(1, int(largest / 2**20 / step) + 1)
    ]
    if budget:
        parts += [line([Point(0, budget), Point(int(largest), budget)], f"stroke:{_RED};stroke-dasharray:4 3")]
        parts += [_label(_RIGHT, y(budget) - 5, f"budget {budget:g}", "end")]
    parts += [line(_estimates(search, chosen), f"stroke:{_BLUE};stroke-dasharray:2 3")]
    for points, colour in zip(uniform.values(), (_ORANGE, _GREEN, _GREY)):
        parts += [line(points, f"stroke:{colour}"), *(_dot(x(p.size), y(p.error), 3, colour) for p in points)]
        parts += [_label(x(point.size) + 5, y(point.error) - 4, point.label, "start") for point in points]
    parts += [_dot(x(chosen.size), y(chosen.measured.error), 6, _BLUE)]
    legend = ["this file, and estimates for other budgets", *(f"--weight-bits, {name}" for name in _UNIFORM), "--fp16"]
    for left, text, colour in zip((60, 360, 680, 900), legend, (_BLUE, _ORANGE, _GREEN, _GREY)):
        parts += [_dot(left, _BOTTOM + 40, 4, colour), _label(left + 10, _BOTTOM + 44, text, "start")]
    return _drawing("Size against error", _BOTTOM + 54, parts)


def _widths(chosen: Trial) -> str:
    """A bar for each layer, as wide as its share of the weights."""
    total, left, parts = max(sum(layer.values.size for layer in chosen.choices), 1), float(_LEFT), []
    for bits in (2, 4, 8, 16):
        parts += [f'<path class="grid" d="M{_LEFT} {140 - 8 * bits}H{_RIGHT}"/>']
        parts += [_label(_LEFT - 6, 144 - 8 * bits, f"{bits} bits", "end")]
    for number, (layer, form) in enumerate(chosen.choices.items()):
        width, height = (_RIGHT - _LEFT) * layer.values.size / total, 8 * min(form.bits, 17)
        box = f'x="{left:.1f}" y="{140 - height}" width="{max(width - 1, 0.5):.1f}" height="{height}"'
        title = f"<title>{escaped(f'{layer.node}: {form}')}</title>"
        bar = f'<rect {box} fill="{_GREEN if form.int8 else _BLUE}">{title}</rect>'
        parts += [f'<a href="#layers-{number}" tabindex="-1">{bar}</a>']
        left += width
    caption = "layers in graph order, each as wide as its share of the weights"
    has_int8 = any(form.int8 for form in chosen.choices.values())
    return _drawing(
        "The width of each layer",
        164,
        [*parts, _label(_RIGHT, 158, caption + "; green runs in int8" * has_int8, "end")],
    )


def _dot(x: float, y: float, radius: int, colour: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{colour}"/>'


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escaped(text)}</text>'


def _drawing(name: str, height: int, parts: Sequence[str]) -> str:
    return f'<svg viewBox="0 0 1000 {height}" role="img" aria-label="{name}">' + "\n".join(parts) + "</svg>"
