"""The search for the smallest file within a budget: calibrate, cost each layer, allocate, and measure whole files."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from onnx2mnn.converter.budget import allocation
from onnx2mnn.converter.budget.allocation import Choices
from onnx2mnn.converter.budget.calibration import Calibration, Draft
from onnx2mnn.converter.budget.costs import Costs, costs_of
from onnx2mnn.converter.budget.float_model import FloatModel, Layer, key_of
from onnx2mnn.converter.budget.formats import EXACT, HALF, Format
from onnx2mnn.converter.budget.plan_file import Plan
from onnx2mnn.converter.budget.samples import Feeds, Measured, divided, measure
from onnx2mnn.converter.budget.spool import Spool
from onnx2mnn.converter.runners.in_memory import make_executor, materialize
from onnx2mnn.option import need
from onnx2mnn.schema.net import Net
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.storage.plan import StoragePlan, Substitute, Weight, WeightFormat
from onnx2mnn.transforms.ir import Context
from onnx2mnn.transforms.pipeline import Pipeline

_KEEPS_WEIGHTS_WHOLE = frozenset({"weights-leave-cache"})
_MOST_TRIALS = 8
_CLOSE_ENOUGH = 0.01
"""The share of the file's size that is not worth another trial."""
_COSTING_WORK = 1.5e12
"""The multiply-adds that measuring the layers one at a time may take. A large model does with fewer samples."""


class Trial(NamedTuple):
    """A whole file, measured on the samples that were held out."""

    choices: Choices
    size: int
    measured: Measured


class Search:
    """`build` makes the model's tables in a context, by a pipeline."""

    def __init__(
        self, build: Callable[[Context, Pipeline], Net], feeds: Iterable[Feeds], spool: Spool, context: Context
    ) -> None:
        self._build, self._context, self.model = build, context, FloatModel()
        recording = Pipeline(_KEEPS_WEIGHTS_WHOLE, plan=StoragePlan(substitutes=self.model.record))
        self.model.load(build(Context(context.options._replace(static=False), context.progress), recording))
        self.layers = list(self.model.layers.values())
        self.samples = divided(feeds, make_executor(self.model.net), spool)
        self.calibration = Calibration(self.model, self.samples, spool, context)
        self.costs: dict[Layer, Costs] = {}
        self.trials: list[Trial] = []
        self._rounded: dict[tuple[Layer, Format], Substitute | None] = {}

    def replay(self, plan: Plan) -> Trial:
        choices = plan.choices(self.layers)
        self.calibration.run()
        for layer, form in choices.items():
            rounder = self.calibration.rounders.get(layer)
            need(rounder or form == EXACT, f"no sample reaches {layer.node}, so the plan must leave it at 32 bits")
            has_grids = rounder and rounder.grids
            need(has_grids or not form.int8, f"the plan has int8 for {layer.node}, which that kernel cannot run")
            need(form != HALF or layer.fits_half, f"the plan has 16 bits for {layer.node}, which float16 cannot hold")
        return self._trial(choices)

    def find_costs(self) -> None:
        def cost(draft: Draft) -> None:
            work, tuning = self.calibration.work, self.samples.tuning
            self._context.progress(f"measuring layer {len(self.costs) + 1} of {len(work)} on its own")
            each = sum(work.values()) * len(work) / (len(self.samples.fitting) + len(tuning))
            some = tuning[: max(2, int(_COSTING_WORK / max(each, 1)))]
            self.costs[draft.rounder.layer] = costs_of(draft, self.model, some, self._context.options.max_error or 1)

        self.calibration.run(cost)

    def mostly_int8(self) -> Trial:
        return self._trial(allocation.mostly_int8(self.costs, self.calibration.work))

    def within(self, budget: float) -> Trial:
        """The sum of the layers' errors only estimates the file's, so each trial corrects the allowance of the next."""
        allowance, passing, failing, best = budget**2 / 2, 0.0, math.inf, None
        for _ in range(_MOST_TRIALS):
            choices = allocation.within(self.costs, self.calibration.work, allowance)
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
        self._context.progress(f"measuring the file with {weights.bits or 16} bits for all weights")
        net = materialize(self._build(Context(self._context.options), Pipeline(plan=StoragePlan(weights))))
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
        self._context.progress("measuring that file on the other samples")
        others = [*self.samples.fitting, *self.samples.tuning]
        return max(trial.measured.bound, measure(make_executor(self._tables(trial.choices)), others).bound)

    def _trial(self, given: Choices) -> Trial:
        choices = {layer: given.get(layer, EXACT) for layer in self.layers}
        if not (trial := next((trial for trial in self.trials if trial.choices == choices), None)):
            net = self._tables(choices)
            self._context.progress(f"measuring file {len(self.trials) + 1} on the held-out samples")
            self.trials.append(
                trial := Trial(choices, Encoded(net).size, measure(make_executor(net), self.samples.held_out))
            )
        return trial

    def _tables(self, choices: Choices) -> Net:
        return materialize(self._build(Context(self._context.options, self._context.progress), self.pipeline(choices)))

    def pipeline(self, choices: Choices) -> Pipeline:
        def substitute(weight: Weight) -> Substitute | None:
            layer = self.model.layers.get(key_of(weight))
            if layer is None or (form := choices[layer]) == EXACT:
                return None
            if (layer, form) not in self._rounded:
                self._context.progress(f"rounding {layer.node} to {form}")
                self._rounded[layer, form] = self.calibration.rounders[layer].substitute(form)
            return self._rounded[layer, form]

        return Pipeline(plan=StoragePlan(substitutes=substitute))
