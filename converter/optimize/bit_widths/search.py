"""Searches for the smallest file within a budget: calibrates, costs each layer, allocates and measures."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from onnx2mnn.converter.optimize.bit_widths import allocation
from onnx2mnn.converter.optimize.bit_widths.allocation import LayerFormats
from onnx2mnn.converter.optimize.bit_widths.costs import Costs, measure_costs
from onnx2mnn.converter.optimize.bit_widths.float_model import FloatModel, WeightLayer, make_plan_with
from onnx2mnn.converter.optimize.bit_widths.samples import MeasuredError, measure_error, split_samples
from onnx2mnn.converter.optimize.bit_widths.statistics import DraftQuantizer, LayerStatistics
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


class MeasuredFile(NamedTuple):
    """Holds the formats of a whole file, with its size and its error on the samples that were held out."""

    choices: LayerFormats
    size: int
    measured: MeasuredError


class BitWidthSearch:
    """Chooses a format for each weight, by the bytes that it saves for the error that it adds to the outputs."""

    def __init__(self, job: SearchJob, feeds: Iterable[Feeds]) -> None:
        spool, self.job, self.model = Spool(), job, FloatModel(job)
        self.layers = self.model.layers
        self.samples = split_samples(feeds, make_executor(self.model.net), spool)
        self.statistics = LayerStatistics(job, self.model, self.samples, spool)
        self.costs: dict[WeightLayer, Costs] = {}
        self.trials: list[MeasuredFile] = []
        self._rounded: dict[tuple[WeightLayer, WeightFormat], Substitute | None] = {}

    def replay(self, saved: PlanFile) -> MeasuredFile:
        choices = saved.match(self.model.weights)
        self.statistics.gather()
        for layer, form in choices.items():
            quantizer = self.statistics.quantizers.get(layer)
            need(quantizer or form == EXACT, f"no sample reaches {layer.node}, so the plan must leave it at 32 bits")
            has_grids = quantizer and quantizer.grids
            need(has_grids or not form.int8, f"the plan has int8 for {layer.node}, which that kernel cannot run")
            need(form != HALF or layer.fits_half, f"the plan has 16 bits for {layer.node}, which float16 cannot hold")
        return self._try_formats(choices)

    def find_costs(self) -> None:
        def cost(draft: DraftQuantizer) -> None:
            work, tuning = self.statistics.work, self.samples.tuning
            self.job.progress(f"measuring layer {len(self.costs) + 1} of {len(work)} on its own")
            each = sum(work.values()) * len(work) / (len(self.samples.fitting) + len(tuning))
            some = tuning[: max(2, int(_COSTING_WORK / max(each, 1)))]
            budget = self.job.program.options.max_error or 1
            self.costs[draft.quantizer.layer] = measure_costs(draft, self.model, some, budget)

        self.statistics.gather(cost)

    def choose_mostly_int8(self) -> MeasuredFile:
        return self._try_formats(allocation.allocate_mostly_int8(self.costs, self.statistics.work))

    def fit_to_budget(self, budget: float) -> MeasuredFile:
        """Return the smallest file whose error on the samples is within the budget.

        The sum of the layers' errors only estimates the file's, so each trial corrects the allowance of the next.
        """
        allowance, passing, failing, best = budget**2 / 2, 0.0, math.inf, None
        for _ in range(_MOST_TRIALS):
            choices = allocation.allocate_within(self.costs, self.statistics.work, allowance)
            if best and self._is_much_the_same(best, choices):
                break
            trial = self._try_formats(choices)
            if (error := self._estimate_unseen_error(trial, budget)) <= budget:
                passing, best = allowance, trial
            else:
                failing = allowance
            aim = allowance * min(max((0.99 * budget / max(error, 1e-9)) ** 2, 1e-2), 1e2)
            allowance = aim if passing < aim < failing else math.sqrt(passing * failing)
        return best or self._try_formats({})

    def measure_uniform(self, weights: WeightFormat) -> tuple[int, float]:
        """Return the size and the error of the file with one format for all weights, rounded without samples."""
        self.job.progress(f"measuring the file with {weights.bits} bits for all weights")
        net = self._build(Plan(weights=weights))
        return Encoded(net).size, measure_error(make_executor(net), self.samples.held_out).error

    def list_squared_errors(self, trial: MeasuredFile) -> dict[WeightLayer, float]:
        """Return the squared error that each layer adds to a file.

        After a replay there are none, since none was measured.
        """
        return {layer: costs[trial.choices[layer]].square for layer, costs in self.costs.items()}

    def _is_much_the_same(self, trial: MeasuredFile, choices: LayerFormats) -> bool:
        pairs = [(costs, trial.choices[layer], choices[layer]) for layer, costs in self.costs.items()]
        saving = sum(costs[old].size - costs[new].size for costs, old, new in pairs)
        return saving < _CLOSE_ENOUGH * trial.size and all(old.int8 == new.int8 for _, old, new in pairs)

    def _estimate_unseen_error(self, trial: MeasuredFile, budget: float) -> float:
        """Return the error that a file is likely to keep on other inputs.

        A few held-out samples may miss the rare inputs on which a model is unsteady, so the others count too.
        """
        if trial.measured.bound > budget:
            return trial.measured.bound
        self.job.progress("measuring that file on the other samples")
        others = [*self.samples.fitting, *self.samples.tuning]
        net = self._build(self.make_plan(trial.choices))
        return max(trial.measured.bound, measure_error(make_executor(net), others).bound)

    def _try_formats(self, given: LayerFormats) -> MeasuredFile:
        choices = {layer: given.get(layer, EXACT) for layer in self.layers}
        if not (trial := next((trial for trial in self.trials if trial.choices == choices), None)):
            net = self._build(self.make_plan(choices))
            self.job.progress(f"measuring file {len(self.trials) + 1} on the held-out samples")
            trial = MeasuredFile(choices, Encoded(net).size, measure_error(make_executor(net), self.samples.held_out))
            self.trials.append(trial)
        return trial

    def _build(self, plan: Plan) -> Net:
        return materialize(self.job.compile(plan, "pin" if self.job.target.is_half else "").net)

    def make_plan(self, choices: LayerFormats) -> Plan:
        """Round each layer to its chosen format."""
        for layer, form in choices.items():
            if form != EXACT and (layer, form) not in self._rounded:
                self.job.progress(f"rounding {layer.node} to {form}")
                self._rounded[layer, form] = self.statistics.quantizers[layer].quantize(form)
        return make_plan_with({layer: self._rounded.get((layer, form)) for layer, form in choices.items()})
