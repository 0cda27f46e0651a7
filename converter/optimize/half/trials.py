"""Runs a model with some pins in simulated half precision, and measures how far it is from holding."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.criteria import Criterion
from onnx2mnn.converter.accuracy.relative_error import measure_relative_error
from onnx2mnn.converter.optimize.calibration import TensorName
from onnx2mnn.converter.optimize.half.minimizing import PinUnit
from onnx2mnn.converter.optimize.half.sensitivity import score_tensors
from onnx2mnn.converter.optimize.job import SearchJob, SpooledSample, format_step
from onnx2mnn.converter.optimize.observers import MinMax
from onnx2mnn.converter.optimize.spool import Spool
from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.runtime_ref.mnn.plan import WeightCache
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import Op, graphs_of
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.half.pins import apply_pins
from onnx2mnn.transforms.backend.half.ranges import SENTINEL
from onnx2mnn.transforms.backend.plan import Pin, Plan

TensorIndex = tuple[str, int]
"""A tensor, by the name of its graph and its index there."""

_NOTICEABLE = 0.5
_BUDGET_SHARE = 0.6
"""The share of an error budget that the arithmetic may take on any one sample. Errors add up as squares."""
_VALUES_PER_OP = 20_000
"""So many values take about as long to simulate as the fixed cost of an op."""


class ExactRun(NamedTuple):
    """Reads a sample, and the outputs that the file gives for it in float32. `peak` is its largest value on the way."""

    feeds: Callable[[], Feeds]
    outputs: Callable[[], dict[str, Array]]
    peak: float


class HalfSimulator:
    """Simulates one compilation of a model in half precision, with any set of pins and its weights in memory."""

    def __init__(self, job: SearchJob, compiled: Compilation, samples: Sequence[SpooledSample]) -> None:
        self.compiled, self._allowed_error = compiled, _BUDGET_SHARE * (job.program.options.max_error or 0)
        self.net, self.criterion = materialize(compiled.net), Criterion.for_net(compiled.net)
        self._ends = {(name, x): MinMax() for name, graph in graphs_of(self.net).items() for x in graph.tensors}
        self.runs, self.left_out, self.work = list[ExactRun](), list[str](), 0.0
        """`work` is that of the largest run, in ops. A large tensor counts as several."""
        spool, self._weights = Spool(), WeightCache()
        for number, (name, read) in enumerate(samples):
            job.progress(format_step("finding the ranges of the values", number, len(samples)))
            outputs, peak = self._run_exactly(read())
            if outputs and all(y.size and (y != y).all() for y in outputs.values()):
                self.left_out.append(name)
            else:
                self.runs.append(ExactRun(read, spool.keep(outputs), peak))
        self.runs.sort(key=lambda run: -run.peak)  # these are the likeliest to overflow
        self._weights.clear()  # from now on, most are needed in half precision

    def _run_exactly(self, feeds: Feeds) -> tuple[dict[str, Array], float]:
        """Run a sample in float32, and add its ranges to those so far. Also return its largest ordinary value."""
        own: dict[TensorName, MinMax] = defaultdict(MinMax)
        work = 0.0

        def observe(graph: str, _: Op, tensor: str, array: Array) -> None:
            nonlocal work
            work += 1 + array.size / _VALUES_PER_OP
            own[graph, tensor].update(array)

        outputs = make_executor(self.net, weights=self._weights).run(feeds, observe=observe)
        for name, ends in own.items():
            self._ends[name].update(np.array([ends.low, ends.high]).astype(ends.dtype))
        self.work = max(self.work, work)
        return outputs, max(
            (ends.peak for ends in own.values() if ends.dtype == np.float32 and ends.peak < SENTINEL), default=0
        )

    def rank_units(self, units: Sequence[PinUnit], case: ExactRun, headroom: float) -> list[PinUnit]:
        """Sort units of pins by the error that their ops add to a sample's outputs, the largest first."""
        scores = score_tensors(make_executor(self.net, "fp32", headroom, self._weights), case.feeds(), case.outputs())
        return sorted(units, key=lambda unit: -sum(scores.get((pin.graph, pin.tensor), 0) for pin in unit))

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

    def measure_error(self, pins: Collection[Pin], case: ExactRun, headroom: float) -> float:
        """Return the worst error of any output, as a multiple of what is allowed.

        A run that fails, as one does if a size comes out wrong, is the worst.
        """
        try:
            results = make_executor(apply_pins(self.net, pins), "fp16", headroom, self._weights).run(case.feeds())
        except (RuntimeFault, CannotVerifyError):
            return math.inf
        return max([0.0, *(self._measure_excess(results[name], want) for name, want in case.outputs().items())])

    def _measure_excess(self, got: Array, want: Array) -> float:
        excess = self.criterion.measure_excess(got, want)
        if self._allowed_error and want.dtype.kind == "f" and excess < math.inf and np.any(want):
            return max(excess, measure_relative_error(got, want) / self._allowed_error)
        return excess

    def make_plan(self, pins: frozenset[Pin], holds: bool) -> Plan:
        """Return the plan that was simulated, with these pins."""
        plan = self.compiled.plan._replace(simulated_graphs=self.reached, half_error=self.criterion.max_error)
        return plan._replace(pins=pins, holds_in_half=holds)

    def find_culprit(self, pins: Collection[Pin], case: ExactRun) -> Op | None:
        """Return the last op of the main graph that rounds before a value is off, or before the run fails."""
        net, rounding = apply_pins(self.net, pins), None
        halves = make_executor(net, "fp16").steps(case.feeds())
        for step in make_executor(net).steps(case.feeds()):
            try:
                half = next(halves)
            except (RuntimeFault, CannotVerifyError):
                return rounding or step.op
            rounding = half.op if half.overflowed or half.rounding_error else rounding
            errors = (Criterion().measure_excess(half.outputs[name], want) for name, want in step.outputs.items())
            if any(error > _NOTICEABLE for error in errors):
                return rounding or step.op
        return rounding
