"""Running a model with some pins in simulated half precision, and measuring how far it is from holding."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.compare import level_of
from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.converter.verify.policy import SIMULATED
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import Net, Op
from onnx2mnn.transforms.backend.half.pins import Pin, graphs_of, with_pins
from onnx2mnn.transforms.backend.half.ranges import SENTINEL

Feeds = dict[str, Array]
Place = tuple[str, int]
"""A tensor, by the name of its graph and its index there."""

DEEP_LIMIT = 0.03
"""The relative L2 error within which a deep model holds.

Every layer adds its rounding, and an output of many values then has a few beyond any tolerance for single values.
To mend those would pin much of the model, and other inputs would still have some.
"""
_DEEP = 16
"""A model with more convolutions and products than this is deep."""
_NOTICEABLE = 0.5
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-3, 1e4


class Case(NamedTuple):
    """A sample, and the outputs that the file gives for it in float32."""

    feeds: Feeds
    outputs: dict[str, Array]


def excess(got: Array, want: Array, as_a_whole: bool = False) -> float:
    """The largest difference as a multiple of what `verify` allows in half precision. Integers must be equal.

    `as_a_whole` gives the relative L2 error as a multiple of `DEEP_LIMIT`, if that is less. A shared offset and masks
    do not count towards the size of the output.
    """
    if got.shape != want.shape:
        return math.inf
    if want.dtype != np.float32:
        return 0.0 if np.array_equal(got, want) else 2 + 100 * float(np.mean(got != want))
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    level, tolerance, values = level_of(want), SIMULATED.tolerance, want[finite].astype(np.float64)
    gaps, scale = np.abs(got[finite] - values), min(max(level.peak, _SMALLEST_SCALE), _LARGEST_SCALE)
    ratios = gaps / (tolerance.share * scale + tolerance.rtol * np.abs(values))
    worst, ordinary = float(ratios.max(initial=0)), np.abs(values) < level.mask
    if not (as_a_whole and ordinary.any() and (spread := values[ordinary].std())):
        return worst
    whole = math.sqrt(np.square(gaps[ordinary]).mean()) / spread / DEEP_LIMIT
    return min(worst, max(whole, float(ratios[~ordinary].max(initial=0))))


class Trials:
    """One build of a model, with its weights in memory. `peaks` has each float tensor that a sample has reached."""

    def __init__(self, net: Net) -> None:
        self.net = materialize(net)
        self.peaks: dict[Place, float] = {}
        self.reached: set[str] = set()
        """The graphs that have run."""
        kinds = [op.type for graph in graphs_of(self.net).values() for op in graph.ops]
        self.is_deep = sum(kind.startswith(("Convolution", "Deconvolution", "MatMul")) for kind in kinds) > _DEEP
        self._indices = {
            (name, tensor): index
            for name, graph in graphs_of(self.net).items()
            for index, tensor in enumerate(graph.tensors)
        }

    def case(self, feeds: Feeds) -> Case:
        """Run a sample in float32, and take note of the ranges."""
        return Case(feeds, make_executor(self.net).run(feeds, observe=self._observe))

    def _observe(self, graph: str, op: Op, tensor: str, array: Array) -> None:
        self.reached.add(graph)
        if array.dtype == np.float32:
            peak = max(-float(array.min(initial=0)), float(array.max(initial=0)))
            place = graph, self._indices[graph, tensor]
            self.peaks[place] = max(self.peaks.get(place, 0), peak if peak < SENTINEL**2 else math.inf)

    def error(self, pins: Collection[Pin], cases: Collection[Case], headroom: float) -> float:
        """The worst `excess` of any output. A run that fails, as one does if a size comes out wrong, is the worst."""
        net, worst = with_pins(self.net, pins), 0.0
        for feeds, outputs in cases:
            try:
                results = make_executor(net, "fp16", headroom).run(feeds)
            except (RuntimeFault, CannotVerifyError):
                return math.inf
            worst = max(worst, *(excess(results[name], want, self.is_deep) for name, want in outputs.items()), 0)
        return worst

    def blamed(self, pins: Collection[Pin], case: Case) -> Op | None:
        """The last op of the main graph that rounds before a value is off, or before the run fails."""
        net, rounding = with_pins(self.net, pins), None
        halves = make_executor(net, "fp16").steps(case.feeds)
        for step in make_executor(net).steps(case.feeds):
            try:
                half = next(halves)
            except (RuntimeFault, CannotVerifyError):
                return rounding or step.op
            rounding = half.op if half.overflowed or half.rounding_error else rounding
            if any(excess(half.outputs[name], want) > _NOTICEABLE for name, want in step.outputs.items()):
                return rounding or step.op
        return rounding
