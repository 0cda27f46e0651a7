"""Searches for the smallest file within a budget: calibrates, costs each layer, allocates and measures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnx2mnn.converter.optimize.bit_widths import allocation
from onnx2mnn.converter.optimize.bit_widths.costs import (
    Costs,
    LayerFormats,
    correct_costs,
    estimate_costs,
    is_surprising,
)
from onnx2mnn.converter.optimize.bit_widths.float_model import FloatModel, WeightLayer, make_plan_with
from onnx2mnn.converter.optimize.bit_widths.sensitivity import probe_layers
from onnx2mnn.converter.optimize.bit_widths.statistics import LayerStatistics
from onnx2mnn.converter.optimize.job import SearchJob, SpooledSample, format_step
from onnx2mnn.converter.optimize.plan_file import PlanFile
from onnx2mnn.converter.optimize.stored_samples import MeasuredError, measure_error
from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.option import need
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.schema.net import Net
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.plan import EXACT, HALF, Plan, Substitute, WeightFormat

_MOST_TRIALS = 8
_CLOSE_ENOUGH = 0.01
"""The share of the file's size that is not worth another trial."""
_PROBING_WORK, _FEWEST_PROBES, _MOST_PROBES = 1.5e10, 4, 12
"""The multiply-adds of the samples that are probed, and how many those may be."""


class MeasuredFile(NamedTuple):
    """Holds the formats of a whole file, with its size and its error on the samples that were held out."""

    choices: LayerFormats
    size: int
    measured: MeasuredError


class BitWidthSearch:
    """Chooses a format for each weight, by the bytes that it saves for the error that it adds to the outputs."""

    def __init__(self, job: SearchJob, samples: Sequence[SpooledSample]) -> None:
        self.job, self.model = job, FloatModel(job)
        self.layers, self.statistics = self.model.layers, LayerStatistics(job, self.model, samples)
        self.held_out, fitting = self.statistics.held_out, self.statistics.fitting
        count = round(_PROBING_WORK * len(fitting) / max(sum(self.statistics.work.values()), 1))
        in_subgraphs = dict.fromkeys(sample for graph, sample in self.statistics.first_to_reach.items() if graph)
        self._probed = [*self.held_out[: min(max(count, _FEWEST_PROBES), _MOST_PROBES)], *in_subgraphs]
        self.costs: dict[WeightLayer, Costs] = {}
        self.trials: list[MeasuredFile] = []
        self._allowance_per_square = 0.8
        self._rounded: dict[tuple[WeightLayer, WeightFormat], Substitute | None] = {}

    def replay(self, saved: PlanFile) -> MeasuredFile:
        choices = saved.match(self.model.weights)
        for layer, form in choices.items():
            quantizer = self.statistics.quantizers.get(layer)
            need(quantizer or form == EXACT, f"no sample reaches {layer.node}, so the plan must leave it at 32 bits")
            has_grids = quantizer and quantizer.grids
            need(has_grids or not form.int8, f"the plan has int8 for {layer.node}, which that kernel cannot run")
            need(form != HALF or layer.fits_half, f"the plan has 16 bits for {layer.node}, which float16 cannot hold")
        return self._try_formats(choices)

    def find_costs(self) -> None:
        quantizers = self.statistics.quantizers
        found = probe_layers(self.model, quantizers, self._probed, self.job.progress)
        for number, (layer, quantizer) in enumerate(quantizers.items()):
            self.job.progress(format_step("comparing each layer's formats", number, len(quantizers)))
            self.costs[layer] = estimate_costs(quantizer, found.pop(layer), self._measure_square)

    def fit_to_budget(self, budget: float) -> MeasuredFile:
        """Return the smallest file whose error on the samples is within the budget.

        A few held-out samples may miss the rare inputs on which a model is unsteady, so the others have the last word.
        So does the sequence of a model with state.
        """
        aim = budget
        for _ in range(_MOST_TRIALS):
            trial = self._fit_to_held_out(aim)
            self.job.progress("measuring that file on the other samples")
            executor = self._load(trial.choices)
            single = measure_error(executor, self.statistics.fitting).bound
            if (bound := max(single, self.job.measure_sequence(executor).bound)) <= budget:
                return trial
            if single <= budget or not correct_costs(
                self.costs, trial.choices, self._measure_square_on_fitting, budget
            ):
                aim = min(aim, trial.measured.bound or aim) * max(0.97 * budget / bound, 0.1)
        return self._try_formats({})

    def _fit_to_held_out(self, budget: float) -> MeasuredFile:
        """Try whole files. The layers' errors only estimate a file's, so each trial corrects the next allowance."""
        allowance, passing, failing, best = self._allowance_per_square * budget**2, 0.0, math.inf, None
        for _ in range(_MOST_TRIALS):
            choices = allocation.allocate_within(self.costs, self.statistics.work, allowance)
            if best and self._is_much_the_same(best, choices):
                break
            trial = self._try_formats(choices)
            if (error := trial.measured.bound) <= budget:
                passing, best, self._allowance_per_square = allowance, trial, allowance / budget**2
            elif self._is_surprising(trial, budget) and correct_costs(
                self.costs, choices, self._measure_square, budget
            ):
                continue
            else:
                failing = allowance
            aim = allowance * min(max((0.99 * budget / max(error, 1e-9)) ** 2, 1e-2), 1e2)
            allowance = aim if passing < aim < failing else math.sqrt(passing * failing)
        return best or self._try_formats({})

    def _is_surprising(self, trial: MeasuredFile, budget: float) -> bool:
        return is_surprising(trial.measured.error**2, allocation.predict_totals(self.costs, trial.choices)[1], budget)

    def _measure_square(self, choices: LayerFormats) -> float:
        return measure_error(self._load(choices), self._probed).error ** 2

    def _measure_square_on_fitting(self, choices: LayerFormats) -> float:
        return measure_error(self._load(choices), self.statistics.fitting).error ** 2

    def _load(self, choices: LayerFormats) -> MnnExecutor:
        return make_executor(self._build(self.make_plan(choices)))

    def measure_uniform(self, weights: WeightFormat) -> tuple[int, float]:
        """Return the size and the error of the file with one format for all weights, rounded without samples."""
        self.job.progress(f"measuring the file with {weights.bits} bits for all weights")
        net = self._build(Plan(weights=weights))
        return Encoded(net).size, measure_error(make_executor(net), self.held_out).error

    def list_squared_errors(self, trial: MeasuredFile) -> dict[WeightLayer, float]:
        """Return the squared error that each layer adds to a file.

        After a replay there are none, since none was measured.
        """
        return {layer: costs[trial.choices[layer]].square for layer, costs in self.costs.items()}

    def _is_much_the_same(self, trial: MeasuredFile, choices: LayerFormats) -> bool:
        pairs = [(costs, trial.choices[layer], choices[layer]) for layer, costs in self.costs.items()]
        saving = sum(costs[old].size - costs[new].size for costs, old, new in pairs)
        return saving < _CLOSE_ENOUGH * trial.size and all(old.int8 == new.int8 for _, old, new in pairs)

    def _try_formats(self, given: LayerFormats) -> MeasuredFile:
        choices = {layer: given.get(layer, EXACT) for layer in self.layers}
        if not (trial := next((trial for trial in self.trials if trial.choices == choices), None)):
            net = self._build(self.make_plan(choices))
            self.job.progress(f"measuring file {len(self.trials) + 1} on the held-out samples")
            trial = MeasuredFile(choices, Encoded(net).size, measure_error(make_executor(net), self.held_out))
            self.trials.append(trial)
        return trial

    def _build(self, plan: Plan) -> Net:
        return materialize(self.job.compile(plan, "pin" if self.job.target.may_be_half else "").net)

    def make_plan(self, choices: LayerFormats) -> Plan:
        """Round each layer to its chosen format."""
        for number, (layer, form) in enumerate(choices.items()):
            if form != EXACT and (layer, form) not in self._rounded:
                self.job.progress(format_step("rounding the layers", number, len(choices)))
                self._rounded[layer, form] = self.statistics.quantizers[layer].quantize(form)
        return make_plan_with({layer: self._rounded.get((layer, form)) for layer, form in choices.items()})
