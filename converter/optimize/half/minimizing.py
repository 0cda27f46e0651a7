"""Finds a small set of pins to float32 with which a model holds, and of which none can be spared."""

from __future__ import annotations

import heapq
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

_NEGLIGIBLE = 0.02
"""The share of the limit by which a part must raise the error to count as sensitive."""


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


def find_fewest_pins(units: Sequence[PinUnit], error: ErrorWithPins, limit: float) -> frozenset[Pin]:
    """Return a small set of pins that bring the error within `limit`, which all of them together must do."""
    chosen = _find_most_sensitive(units, error, limit)
    if error(_join(chosen)) > limit:
        chosen += _find_needed(_join(chosen), [unit for unit in units if unit not in chosen], error, limit)
    pins = _join(_find_needed(frozenset(), chosen, error, limit))
    while True:
        before = pins
        for pin in sorted(pins, reverse=True):
            pins = pins - {pin} if error(pins - {pin}) <= limit else pins
        if pins == before:
            return pins


def _join(units: Sequence[PinUnit]) -> frozenset[Pin]:
    return frozenset(itertools.chain.from_iterable(units))


def _find_most_sensitive(units: Sequence[PinUnit], error: ErrorWithPins, limit: float) -> list[PinUnit]:
    """Take the most sensitive units until the model holds, or no other is sensitive on its own.

    The sensitivity of a span of units is the error with all others pinned. Halving the worst span finds the worst unit.
    """
    everything = _join(units)
    floor, chosen = error(everything) + _NEGLIGIBLE * limit, list[PinUnit]()
    spans = [(-error(frozenset()), 0, len(units))]
    while spans and -spans[0][0] > floor:
        _, start, stop = heapq.heappop(spans)
        if stop - start > 1:
            for low, high in itertools.pairwise((start, (start + stop) // 2, stop)):
                heapq.heappush(spans, (-error(everything - _join(units[low:high])), low, high))
            continue
        chosen.append(units[start])
        if (not spans or -spans[0][0] <= limit) and error(_join(chosen)) <= limit:
            break
    return chosen


def _find_needed(given: frozenset[Pin], units: list[PinUnit], error: ErrorWithPins, limit: float) -> list[PinUnit]:
    """Return those of `units` that the model needs beside `given`, preferring the first.

    This is Junker's QuickXplain.
    """
    if error(given) <= limit:
        return []
    if len(units) <= 1:
        return units
    first, second = units[: len(units) // 2], units[len(units) // 2 :]
    later = _find_needed(given | _join(first), second, error, limit)
    return _find_needed(given | _join(later), first, error, limit) + later
