"""Runs a model with some pins in simulated half precision, and measures how far it is from holding."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.criteria import Criterion
from onnx2mnn.converter.optimize.calibration import NetTracer, calibrate
from onnx2mnn.converter.optimize.observers import MinMax
from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import Op, graphs_of
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.half.pins import apply_pins
from onnx2mnn.transforms.backend.half.ranges import SENTINEL
from onnx2mnn.transforms.backend.plan import Pin

TensorIndex = tuple[str, int]
"""A tensor, by the name of its graph and its index there."""

_NOTICEABLE = 0.5


class ExactRun(NamedTuple):
    """Holds a sample, and the outputs that the file gives for it in float32."""

    feeds: Feeds
    outputs: dict[str, Array]


class HalfSimulator:
    """Simulates one compilation of a model in half precision, with any set of pins and its weights in memory."""

    def __init__(self, compiled: Compilation) -> None:
        self.compiled, self.net, self.criterion = compiled, materialize(compiled.net), Criterion.for_net(compiled.net)
        self._ends = {(name, x): MinMax() for name, graph in graphs_of(self.net).items() for x in graph.tensors}

    def run_exactly(self, feeds: Feeds) -> ExactRun:
        """Run a sample in float32, and take note of the ranges."""
        calibrate(tracer := NetTracer(self.net, [feeds]), self._ends.items())
        return ExactRun(feeds, tracer.outputs)

    @property
    def reached(self) -> frozenset[str]:
        """The graphs that a sample has run."""
        return frozenset(graph for (graph, _), ends in self._ends.items() if ends.dtype is not None)

    @property
    def peaks(self) -> dict[TensorIndex, float]:
        """The largest magnitude of each float tensor that a sample has reached."""
        return {
            (name, index): ends.peak if ends.peak < SENTINEL**2 else math.inf
            for name, graph in graphs_of(self.net).items()
            for index, tensor in enumerate(graph.tensors)
            if (ends := self._ends[name, tensor]).dtype == np.float32
        }

    def measure_error(self, pins: Collection[Pin], cases: Collection[ExactRun], headroom: float) -> float:
        """Return the worst error of any output, as a multiple of what is allowed.

        A run that fails, as one does if a size comes out wrong, is the worst.
        """
        net, worst = apply_pins(self.net, pins), 0.0
        for feeds, outputs in cases:
            try:
                results = make_executor(net, "fp16", headroom).run(feeds)
            except (RuntimeFault, CannotVerifyError):
                return math.inf
            for name, want in outputs.items():
                worst = max(worst, self.criterion.measure_excess(results[name], want))
        return worst

    def find_culprit(self, pins: Collection[Pin], case: ExactRun) -> Op | None:
        """Return the last op of the main graph that rounds before a value is off, or before the run fails."""
        net, rounding = apply_pins(self.net, pins), None
        halves = make_executor(net, "fp16").steps(case.feeds)
        for step in make_executor(net).steps(case.feeds):
            try:
                half = next(halves)
            except (RuntimeFault, CannotVerifyError):
                return rounding or step.op
            rounding = half.op if half.overflowed or half.rounding_error else rounding
            errors = (Criterion().measure_excess(half.outputs[name], want) for name, want in step.outputs.items())
            if any(error > _NOTICEABLE for error in errors):
                return rounding or step.op
        return rounding
