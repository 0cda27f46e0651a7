"""Finds a small set of pins to float32 with which a model holds, and of which none can be spared."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Collection, Sequence

from onnx2mnn.runtime_ref.mnn.call import COPIES
from onnx2mnn.runtime_ref.mnn.placement import SPREADING
from onnx2mnn.schema.net import Net, graphs_of
from onnx2mnn.transforms.backend.half.ranges import find_outputs
from onnx2mnn.transforms.backend.plan import Pin

ErrorWithPins = Callable[[frozenset[Pin]], float]
"""The error of the model with these pins."""
PinUnit = list[Pin]


def group_pins(net: Net, floats: Collection[tuple[str, int]]) -> list[PinUnit]:
    """Return every pin that these tensors can have, grouped into units, in the order of the ops.

    Pins that spread to each other are one unit.
    """
    units: list[PinUnit] = []
    for name, graph in graphs_of(net).items():
        outputs, taken = find_outputs(graph), {info.index for info in graph.tensor_infos}
        homes: dict[int, PinUnit] = {}
        for op in graph.ops:
            sources = [index for index in op.inputs or () if (name, index) in floats]
            follows = len(sources) == 1 and sources[0] in homes and op.type in COPIES | SPREADING
            for index in op.outputs or ():
                if (name, index) not in floats or index in taken:
                    continue
                if not follows:
                    units.append([])
                homes[index] = unit = homes[sources[0]] if follows else units[-1]
                is_computed = op.type not in ("Input", "If", "While", "Cast")
                if op.type in ("Const", "Concat", "Pack", "Padding") or (index in outputs and is_computed):
                    unit.append(Pin(name, index, through_cast=True))
                if index not in outputs:
                    unit.append(Pin(name, index))
    return [unit for unit in units if unit]


def find_fewest_pins(
    given: frozenset[Pin], ranked: Sequence[PinUnit], error: ErrorWithPins, limit: float, spare_trials: int
) -> frozenset[Pin]:
    """Return `given` with more pins that bring the error within `limit`, which all of them together must do.

    Bisection finds how many of the `ranked` units are enough, the most sensitive first. Then up to `spare_trials` go
    to finding those among them that are not needed.
    """
    ranked = [unit for unit in ranked if not given.issuperset(unit)]
    count = bisect.bisect_left(range(len(ranked)), True, key=lambda n: error(given | _join(ranked[:n])) <= limit)
    tried: set[frozenset[Pin]] = set()

    def holds(pins: frozenset[Pin]) -> bool:
        if len(tried) < spare_trials:
            tried.add(pins)
        return pins in tried and error(pins) <= limit

    pins, before = given | _join(_find_needed(given, list(ranked[:count]), holds)), None
    if error(pins) > limit:  # more pins are not always better, so parts that hold need not hold together
        pins = given | _join(ranked[:count])
    while pins != before:
        before = pins
        for pin in sorted(pins - given, reverse=True):
            pins = pins - {pin} if holds(pins - {pin}) else pins
    return pins


def _join(units: Sequence[PinUnit]) -> frozenset[Pin]:
    return frozenset(itertools.chain.from_iterable(units))


def _find_needed(given: frozenset[Pin], units: list[PinUnit], holds: Callable[[frozenset[Pin]], bool]) -> list[PinUnit]:
    """Return those of `units` that the model needs beside `given`, preferring the first, by Junker's QuickXplain."""
    if holds(given):
        return []
    if len(units) <= 1:
        return units
    first, second = units[: len(units) // 2], units[len(units) // 2 :]
    later = _find_needed(given | _join(first), second, holds)
    return _find_needed(given | _join(later), first, holds) + later
