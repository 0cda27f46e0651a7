"""The search for the smallest file within a budget: calibrate, cost each layer, allocate, and measure whole files."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from onnx2mnn.converter.optimize.bit_widths import allocation
from onnx2mnn.converter.optimize.bit_widths.allocation import Choices
from onnx2mnn.converter.optimize.bit_widths.costs import Costs, costs_of
from onnx2mnn.converter.optimize.bit_widths.float_model import FloatModel, Layer, plan_with
from onnx2mnn.converter.optimize.bit_widths.samples import MeasuredError, measure, split_samples
from onnx2mnn.converter.optimize.bit_widths.statistics import Draft, LayerStatistics
from onnx2mnn.converter.optimize.job import SearchJob
from onnx2mnn.converter.optimize.plan_file import PlanFile
from onnx2mnn.converter.optimize.spool import Spool
from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.option import need
from onnx2mnn.schema.net import Net
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.plan import EXACT, HALF, Plan, Substitute, WeightFormat

_MOST_TRIALS = 8
_CLOSE_ENOUGH = 0.01
"""The share of the file's size that is not worth another trial."""
_COSTING_WORK = 1.5e12
"""The multiply-adds that measuring the layers one at a time may take. A large model does with fewer samples."""


class Trial(NamedTuple):
    """A whole file, measured on the samples that were held out."""

    choices: Choices
    size: int
    measured: MeasuredError


class BitWidthSearch:
    """Chooses a format for each weight, by the bytes that it saves for the error that it adds to the outputs."""

    def __init__(self, job: SearchJob, feeds: Iterable[Feeds]) -> None:
        spool, self.job, self.model = Spool(), job, FloatModel(job)
        self.layers = self.model.layers
        self.samples = split_samples(feeds, make_executor(self.model.net), spool)
        self.statistics = LayerStatistics(job, self.model, self.samples, spool)
        self.costs: dict[Layer, Costs] = {}
        self.trials: list[Trial] = []
        self._rounded: dict[tuple[Layer, WeightFormat], Substitute | None] = {}

    def replay(self, saved: PlanFile) -> Trial:
        choices = saved.match(self.model.weights)
        self.statistics.gather()
        for layer, form in choices.items():
            rounder = self.statistics.rounders.get(layer)
            need(rounder or form == EXACT, f"no sample reaches {layer.node}, so the plan must leave it at 32 bits")
            has_grids = rounder and rounder.grids
            need(has_grids or not form.int8, f"the plan has int8 for {layer.node}, which that kernel cannot run")
            need(form != HALF or layer.fits_half, f"the plan has 16 bits for {layer.node}, which float16 cannot hold")
        return self._trial(choices)

    def find_costs(self) -> None:
        def cost(draft: Draft) -> None:
            work, tuning = self.statistics.work, self.samples.tuning
            self.job.progress(f"measuring layer {len(self.costs) + 1} of {len(work)} on its own")
            each = sum(work.values()) * len(work) / (len(self.samples.fitting) + len(tuning))
            some = tuning[: max(2, int(_COSTING_WORK / max(each, 1)))]
            self.costs[draft.rounder.layer] = costs_of(draft, self.model, some, self.job.program.options.max_error or 1)

        self.statistics.gather(cost)

    def mostly_int8(self) -> Trial:
        return self._trial(allocation.mostly_int8(self.costs, self.statistics.work))

    def within(self, budget: float) -> Trial:
        """The sum of the layers' errors only estimates the file's, so each trial corrects the allowance of the next."""
        allowance, passing, failing, best = budget**2 / 2, 0.0, math.inf, None
        for _ in range(_MOST_TRIALS):
            choices = allocation.within(self.costs, self.statistics.work, allowance)
            if best and self._is_much_the_same(best, choices):
                break
            trial = self._trial(choices)
            if (error := self._error_to_expect(trial, budget)) <= budget:
                passing, best = allowance, trial
            else:
                failing = allowance
            aim = allowance * min(max((0.99 * budget / max(error, 1e-9)) ** 2, 1e-2), 1e2)
            allowance = aim if passing < aim < failing else math.sqrt(passing * failing)
        return best or self._trial({})

    def uniform(self, weights: WeightFormat) -> tuple[int, float]:
        """The size and the error of the file that has one format for all weights, rounded without the samples."""
        self.job.progress(f"measuring the file with {weights.bits} bits for all weights")
        net = self._build(Plan(weights=weights))
        return Encoded(net).size, measure(make_executor(net), self.samples.held_out).error

    def squares(self, trial: Trial) -> dict[Layer, float]:
        """The squared error that each layer adds to a file. After a replay there are none, since none was measured."""
        return {layer: costs[trial.choices[layer]].square for layer, costs in self.costs.items()}

    def _is_much_the_same(self, trial: Trial, choices: Choices) -> bool:
        pairs = [(costs, trial.choices[layer], choices[layer]) for layer, costs in self.costs.items()]
        saving = sum(costs[old].size - costs[new].size for costs, old, new in pairs)
        return saving < _CLOSE_ENOUGH * trial.size and all(old.int8 == new.int8 for _, old, new in pairs)

    def _error_to_expect(self, trial: Trial, budget: float) -> float:
        """A few held-out samples may miss the rare inputs on which a model is unsteady, so the others count too."""
        if trial.measured.bound > budget:
            return trial.measured.bound
        self.job.progress("measuring that file on the other samples")
        others = [*self.samples.fitting, *self.samples.tuning]
        net = self._build(self.make_plan(trial.choices))
        return max(trial.measured.bound, measure(make_executor(net), others).bound)

    def _trial(self, given: Choices) -> Trial:
        choices = {layer: given.get(layer, EXACT) for layer in self.layers}
        if not (trial := next((trial for trial in self.trials if trial.choices == choices), None)):
            net = self._build(self.make_plan(choices))
            self.job.progress(f"measuring file {len(self.trials) + 1} on the held-out samples")
            trial = Trial(choices, Encoded(net).size, measure(make_executor(net), self.samples.held_out))
            self.trials.append(trial)
        return trial

    def _build(self, plan: Plan) -> Net:
        return materialize(self.job.compile(plan, "pin" if self.job.target.is_half else "").net)

    def make_plan(self, choices: Choices) -> Plan:
        """Round each layer to its chosen format."""
        for layer, form in choices.items():
            if form != EXACT and (layer, form) not in self._rounded:
                self.job.progress(f"rounding {layer.node} to {form}")
                self._rounded[layer, form] = self.statistics.rounders[layer].substitute(form)
        return plan_with({layer: self._rounded.get((layer, form)) for layer, form in choices.items()})
