"""Searches for what a model needs to hold in half precision: stepped recurrent layers, rescaling and pins."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Container, Sequence
from typing import NamedTuple

from onnx2mnn import limits
from onnx2mnn.converter.optimize.half.minimizing import find_fewest_pins, group_pins
from onnx2mnn.converter.optimize.half.repairs import Repairs, apply_scaling, find_pins
from onnx2mnn.converter.optimize.half.trials import ExactRun, HalfSimulator
from onnx2mnn.converter.optimize.job import SearchJob, SpooledSample, format_step
from onnx2mnn.converter.optimize.stored_samples import note_left_out
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.half.ranges import HEADROOM
from onnx2mnn.transforms.backend.half.rescaling import WINOGRAD_GAIN, choose_exponent, choose_exponents
from onnx2mnn.transforms.backend.plan import Pin, Plan
from onnx2mnn.transforms.ir import Value
from onnx2mnn.transforms.ir.ops import Recurrent

_MARGIN = 0.7
"""The share of the tolerance that the simulation may use. The device rounds in another order."""
_LAST_MARGIN = 0.9
"""The same, for a model that no pins bring within `_MARGIN`."""
_BEYOND_HELP = 10
"""If the best pins leave this many times the tolerance, the file gets none."""
_PRUNING_WORK, _SIMULATING_WORK = 25_000, 20_000
"""The ops that may be simulated to spare needless pins, and to find a worse sample than one that fails."""
_FEW_TRIALS, _TIGHTENING = 50, 0.6
"""A model that affords fewer trials aims lower by this factor after each sample that fails."""


def choose_float32_ops(
    job: SearchJob, plan: Plan, samples: Sequence[SpooledSample], repairs: Repairs | None = None
) -> Plan:
    """Return `plan` with what the samples show that half precision needs. Without them, compiling goes by bounds.

    Given `repairs` are replayed and checked, with no search.
    """
    why = "it had no samples; give some with --inputs"
    if samples:
        try:
            plan = apply_scaling(job, plan, repairs) if repairs else plan
            why, compiled = "it is too large to simulate", job.compile(plan, "pin")
            if Encoded(compiled.net).size <= limits.MAX_FILE_BYTES:
                simulator, why = HalfSimulator(job, compiled, samples), "every sample gives only NaN"
                note_left_out(job.notes, simulator.left_out)
                if simulator.runs:
                    search = _HalfSearch(job, samples)
                    return search.replay(simulator, repairs) if repairs else search.run(simulator)
        except (RuntimeFault, CannotVerifyError) as error:
            job.notes.advise_float32(f"a part that cannot be simulated ({error})")
            why = "the samples could not be run"
    job.notes.add("half-precision", f"only bounds say what fits half precision, because {why}")
    return plan


class _HalfSearch(NamedTuple):
    job: SearchJob
    samples: Sequence[SpooledSample]

    def run(self, trials: HalfSimulator) -> Plan:
        plan, failing = trials.compiled.plan, self._find_worst_run(trials)
        is_recurrent = any(isinstance(op.prim, Recurrent) for op in trials.compiled.graph.walk())
        if failing and is_recurrent and (fused := _measure_best_error(trials, failing)) > _LAST_MARGIN:
            stepped = self._simulate(plan._replace(steps_recurrent=True))
            if not (worst := self._find_worst_run(stepped)) or _measure_best_error(stepped, worst) < fused:
                plan, trials, failing = stepped.compiled.plan, stepped, worst
        if failing and (exponents := self._choose_exponents(trials)):
            trials = self._simulate(plan._replace(exponents=exponents))
            failing = self._find_worst_run(trials)
        if self.job.target.is_gpu:  # where a pin does nothing
            return self._check(
                trials, frozenset(), "a value that no scaling makes fit, or rounding that reaches the outputs"
            )
        return trials.make_plan(*self._choose_pins(trials, failing) if failing else (frozenset(), True))

    def replay(self, trials: HalfSimulator, repairs: Repairs) -> Plan:
        pins = find_pins(self.job, trials.net, repairs, _list_every_pin(trials))
        return self._check(trials, pins, "rounding that the plan does not keep out")

    def _check(self, trials: HalfSimulator, pins: frozenset[Pin], cause: str) -> Plan:
        """Return the plan with these pins, and advise float32 for this cause unless every sample holds."""
        if failing := self._find_worst_run(trials, pins, headroom=1, limit=_LAST_MARGIN):
            op = trials.find_culprit(pins, failing)
            self.job.notes.advise_float32(cause, op.name if op else "")
        return trials.make_plan(pins, holds=not failing)

    def _simulate(self, plan: Plan) -> HalfSimulator:
        return HalfSimulator(self.job, self.job.compile(plan, "pin"), self.samples)

    def _find_worst_run(
        self, trials: HalfSimulator, pins: Collection[Pin] = (), headroom: float = HEADROOM, limit: float = _MARGIN
    ) -> ExactRun | None:
        """Return the sample with the largest error, if that is beyond `limit`. None means that all samples hold.

        Once a large model has failed, the other samples wait, and they come first the next time.
        """
        worst, count = None, len(trials.runs)
        for number in range(count):
            if worst and number * trials.work > _SIMULATING_WORK:
                break
            self.job.progress(format_step("simulating half precision", number, count))
            trials.runs.append(run := trials.runs.pop(0))
            if (error := trials.measure_error(pins, run, headroom)) > limit:
                worst, limit = run, error
        return worst

    def _choose_exponents(self, trials: HalfSimulator) -> dict[int, int]:
        """Find the peak of each value in its tensor, and plan the scaling on the graph as that pass will find it."""
        compiled, peaks = trials.compiled, trials.peaks
        places = {
            x: (name, index) for name in reversed(list(compiled.tensors)) for x, index in compiled.tensors[name].items()
        }
        unscaled = self.job.compile(compiled.plan, "rescale")
        large = {}
        for x in (x for graph in unscaled.graph.nested() for x in graph.defined()):
            peak = peaks.get(places.get(_find_stored(compiled.values[x.id], places), ("", -1)), 0)
            if math.isinf(peak) or choose_exponent(peak * WINOGRAD_GAIN):
                large[x] = peak
        return choose_exponents(unscaled.graph.nested(), large)

    def _choose_pins(self, trials: HalfSimulator, failing: ExactRun) -> tuple[frozenset[Pin], bool]:
        """Search on the worst sample, and again with each that the result fails on. Also return whether it holds."""
        units, everything = group_pins(trials.net, trials.peaks), _list_every_pin(trials)
        pins, spare = frozenset[Pin](), int(min(max(_PRUNING_WORK / trials.work, 4), 400))
        headroom, best, hardest = float(HEADROOM), 0.0, failing
        run: ExactRun | None = failing
        share = 1.0
        while run:
            error = self._make_measure(trials, run, most=spare + len(units).bit_length() + 2)
            if error(everything, headroom) > _MARGIN and error(everything, headroom) > error(everything, 1):
                headroom = 1
            if error(everything, headroom) > best:
                best, hardest = error(everything, headroom), run
            if best > _BEYOND_HELP:
                pins = frozenset()
                break
            limit = _MARGIN if best <= _MARGIN else _LAST_MARGIN if best <= _LAST_MARGIN else 1.25 * best
            ranked = trials.rank_units(units, run, headroom)
            aim = min(limit, max(share * limit, 2 * error(everything, headroom)))
            pins = find_fewest_pins(pins, ranked, functools.partial(error, headroom=headroom), aim, spare)
            if spare < _FEW_TRIALS:  # each failing sample costs a search, so the next pins should serve others too
                share *= _TIGHTENING
            run = self._find_worst_run(trials, pins, headroom, limit)
        if best > _LAST_MARGIN:
            op = trials.find_culprit(everything, hardest)
            what = (
                "an infinity, or a value that does not fit" if math.isinf(best) else "rounding that reaches the outputs"
            )
            self.job.notes.advise_float32(f"{what}, in an op that cannot be pinned to float32", op.name if op else "")
        return pins, best <= _LAST_MARGIN

    def _make_measure(self, trials: HalfSimulator, run: ExactRun, most: int) -> Callable[..., float]:
        """Return the error of one sample as a function of the pins and the headroom. No trial is run twice."""
        errors: dict[tuple[frozenset[Pin], float], float] = {}

        def measure(pins: frozenset[Pin], headroom: float) -> float:
            if (pins, headroom) not in errors:
                self.job.progress(f"searching for the ops that need float32: trial {len(errors) + 1} of about {most}")
                errors[pins, headroom] = trials.measure_error(pins, run, headroom)
            return errors[pins, headroom]

        return measure


def _list_every_pin(trials: HalfSimulator) -> frozenset[Pin]:
    return frozenset(pin for unit in group_pins(trials.net, trials.peaks) for pin in unit)


def _measure_best_error(trials: HalfSimulator, run: ExactRun) -> float:
    return trials.measure_error(_list_every_pin(trials), run, 1)


def _find_stored(value: Value, stored: Container[Value]) -> Value:
    """Return what later passes have put in the place of `value`, or the value that it is only another view of."""
    while value not in stored and (value.replacement is not None or value.prim.moves):
        value = value.args[0] if value.replacement is None else value.replacement
    return value
