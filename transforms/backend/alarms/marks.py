"""Testing the sources of a taint, and spreading the results over the samples of an output."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence

from onnx2mnn.transforms.backend.alarms.samples import Place
from onnx2mnn.transforms.backend.alarms.taint import Source
from onnx2mnn.transforms.backend.guards.sums import sum_in_two_steps
from onnx2mnn.transforms.ir import Builder, Graph, Size, Value, ops

Losses = Iterable[tuple[Source, Mapping[int, Place]]]


def marks_for(b: Builder, y: Value, losses: Losses, builders: Mapping[Graph, Builder]) -> list[Value]:
    """Tensors that broadcast to `y`. They are NaN for the samples that a source has spoilt, and else 0."""
    groups: dict[tuple[Place, ...], list[Value]] = {}
    for source, places in losses:
        axes = _separable(b, places)
        with builders[source.graph] as owner:
            groups.setdefault(tuple(places[axis] for axis in axes), []).append(_test(owner, source, axes))
    return [_spread(b, functools.reduce(operator.add, tests), places, y) for places, tests in groups.items()]


def _separable(b: Builder, places: Mapping[int, Place]) -> list[int]:
    """The axes of a source that its mark tells apart: as many as lie along axes of `y` of their own, in order."""
    axes: list[int] = []
    for axis in sorted(places):
        if b.can_compute(places[axis].run) and (not axes or places[axes[-1]].axis < places[axis].axis):
            axes.append(axis)
    return axes


def _test(b: Builder, source: Source, axes: Sequence[int]) -> Value:
    """NaN or 0 for each entry along `axes`. A number less itself is NaN unless it is finite."""
    x = source.value
    x = b.maximum(x, 0) if source.allows_lowest else x
    x = b.minimum(x, 1) if source.allows_highest else x
    zeros = x - x
    if x.shape is None:
        zeros, others = b.flatten(zeros), [0]
    else:
        last = max(axes, default=-1) + 1
        sizes = b.dims(x)
        zeros = b.reshape(zeros, [*sizes[:last], -1 if last < x.rank else 1])
        others = [axis for axis in range(last + 1) if axis not in axes]
    for axis in reversed(others):
        total = ops.ReduceSum(axes=(axis,), keep=False, guarded=(sum_in_two_steps.name,))  # zeros do not drift
        zeros = b.squeeze(zeros, axis) if zeros.dims[axis] == 1 else b.apply(total, zeros)
    return zeros


def _spread(b: Builder, tests: Value, places: Sequence[Place], y: Value) -> Value:
    """Give `tests`, which has an axis for each of `places`, the axes of `y`."""
    if not places:
        return tests
    for at, place in enumerate(places):
        if not place.fills(y):
            tests = b.gather(tests, _sample_numbers(b, y, place, b.dim(tests, at)), at)
    own = {place.axis for place in places}
    return b.unsqueeze(tests, *(axis for axis in range(y.rank) if axis not in own))


def _sample_numbers(b: Builder, y: Value, place: Place, count: Size) -> Value:
    """The sample that each entry along a merged axis belongs to."""
    run = b.compute(place.run)
    return b.iota(b.dim(y, place.axis)) // b.greatest(run, 1) % b.greatest(count, 1)
