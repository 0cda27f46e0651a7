"""Builds the marks that turn an output into NaN for each sample whose input was not finite."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence

from onnx2mnn.transforms.backend.alarms.samples import SampleAxis
from onnx2mnn.transforms.backend.alarms.taint import Taints, TaintSource
from onnx2mnn.transforms.backend.guards.sums import sum_in_two_steps
from onnx2mnn.transforms.backend.kernels.costs import guess_size
from onnx2mnn.transforms.ir import Builder, Graph, Size, Value, ops

_SHORTEST_ROW, _FEWEST_ELEMENTS = 64, 1 << 13
"""A product has fixed costs for each row and for each call, which a smaller sample does not repay."""


def build_marks(b: Builder, y: Value, taints: Taints, builders: Mapping[Graph, Builder]) -> list[Value]:
    """Build tensors that broadcast to `y`, and are NaN for the samples that a source has spoilt and else 0."""
    groups: dict[tuple[SampleAxis, ...], list[Value]] = {}
    for source, places in taints.find_losses(y):
        if 0 in (source.value.shape or ()):
            continue
        axes = _choose_sample_axes(b, places)
        with builders[source.graph] as owner:
            test = _test_for_non_finite(owner, source, axes)
            groups.setdefault(tuple(places[axis] for axis in axes), []).append(test)
    return [_align_with_output(b, functools.reduce(operator.add, tests), places, y) for places, tests in groups.items()]


def _choose_sample_axes(b: Builder, places: Mapping[int, SampleAxis]) -> list[int]:
    """Choose the axes of a source along which its mark tells samples apart.

    Each must lie along an axis of its own in the marked tensor, and in the same order.
    """
    axes: list[int] = []
    for axis in sorted(places):
        if b.can_compute(places[axis].run) and (not axes or places[axes[-1]].axis < places[axis].axis):
            axes.append(axis)
    return axes


def _test_for_non_finite(b: Builder, source: TaintSource, axes: Sequence[int]) -> Value:
    """Build a tensor with the source's `axes`, which is NaN where the source is not finite and else 0.

    It subtracts the source from itself, or multiplies its rows by zeros, which reads it only once. Either gives 0 only
    for finite numbers.
    """
    x = source.value
    x = b.maximum(x, 0) if source.allows_lowest else x
    x = b.minimum(x, 1) if source.allows_highest else x
    last = max(axes, default=-1) + 1
    sample = [guess_size(size) for size in (x.shape or ())[last:]]
    if len(sample) > 1 and sample[-1] >= _SHORTEST_ROW and math.prod(sample) >= _FEWEST_ELEMENTS:
        zeros = b.apply(ops.MatMul(transpose_b=True), x, b.fill([1, b.dim(x, -1)], 0, x.dtype))
    else:
        zeros = x - x
    if x.shape is None:
        zeros, others = b.flatten(zeros), [0]
    else:
        zeros = b.reshape(zeros, [*b.dims(x)[:last], -1 if last < x.rank else 1])
        others = [axis for axis in range(last + 1) if axis not in axes]
    for axis in reversed(others):
        total = ops.ReduceSum(axes=(axis,), keep=False, guarded=(sum_in_two_steps.name,))  # zeros do not drift
        zeros = b.squeeze(zeros, axis) if zeros.dims[axis] == 1 else b.apply(total, zeros)
    return zeros


def _align_with_output(b: Builder, tests: Value, places: Sequence[SampleAxis], y: Value) -> Value:
    """Give `tests`, which has an axis for each of `places`, the axes of `y`."""
    if not places:
        return tests
    for at, place in enumerate(places):
        if not place.fills(y):
            tests = b.gather(tests, _number_samples(b, y, place, b.dim(tests, at)), at)
    own = {place.axis for place in places}
    return b.unsqueeze(tests, *(axis for axis in range(y.rank) if axis not in own))


def _number_samples(b: Builder, y: Value, place: SampleAxis, count: Size) -> Value:
    """Compute which sample each entry of `y` belongs to, along an axis that has been merged with others."""
    run = b.compute(place.run)
    return b.iota(b.dim(y, place.axis)) // b.greatest(run, 1) % b.greatest(count, 1)
