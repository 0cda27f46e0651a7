"""Measures over all runs together: the metrics of lossy outputs, and what the runs have left untested."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnx2mnn.converter.accuracy.compare import is_exact
from onnx2mnn.converter.accuracy.metrics import Metrics
from onnx2mnn.converter.samples.given import Sample
from onnx2mnn.converter.verify.measuring import RunMeasurement
from onnx2mnn.converter.verify.policy import has_user_tolerance
from onnx2mnn.converter.verify.report import ALL_RUNS, RunCheck
from onnx2mnn.converter.verify.running import ModelPair
from onnx2mnn.errors import printable
from onnx2mnn.schema.lazy import Array


class RunTotals:
    """Gathers what is measured over all runs together. It keeps no array."""

    def __init__(self, pair: ModelPair) -> None:
        self._pair = pair
        self._metrics: dict[str, Metrics] = {}
        self._states: dict[str, set[str]] = {}
        self._inputs: dict[str, set[float | None]] = {}
        self._constants: dict[str, set[tuple[object, ...] | None]] = {}

    def add(self, data: Sample, measured: RunMeasurement) -> list[RunCheck]:
        """Add one run to the totals.

        Returns its checks, in which a mask or labels that have a limit need not be equal.
        """
        for name, array in data.feeds.items():
            only = float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None
            self._inputs[name] = {only} if self._inputs.get(name, {only}) == {only} else {None}
        checks = list(measured.checks)
        for position, check in enumerate(checks):
            if (want := measured.want.get((check.name, check.against))) is None:
                continue
            limits = self._choose_limits(check.name, want)
            if check.against == "onnx":
                self._states.setdefault(check.name, set()).add(state := _describe_triviality(want))
                is_blank = state == "constant" and want.size > 1 and bool(data.feeds)
                self._constants.setdefault(check.name, set()).add((want.shape, want.flat[0]) if is_blank else None)
                if check.status != "unverified" and (limits or self._pair.find_accuracy(check.name, want.dtype).cause):
                    metrics = self._metrics.setdefault(check.name, Metrics(check.name, limits))
                    metrics.add(measured.got[check.name], want, check.rel_l2, check.cosine)
            covered = check.against == "onnx" or np.array_equal(want, measured.want[check.name, "onnx"])
            if check.status == "fail" and check.max_abs is not None and _may_differ(want, limits) and covered:
                checks[position] = check._replace(status="pass", problem="")
        return checks

    def _choose_limits(self, output: str, want: Array) -> dict[str, float]:
        """Return the user's limits and, for a mask or labels from lossy weights, the default one."""
        limits, agreement = self._pair.find_limits(output), self._pair.find_accuracy(output, want.dtype).agreement
        is_unlimited = not _may_differ(want, limits) and not has_user_tolerance(self._pair.settings)
        if agreement and is_exact(want.dtype) and is_unlimited:
            limits["iou" if want.dtype.kind == "b" else "top1"] = agreement
        return limits

    def finish(self) -> None:
        """Add the metrics, the checks of their limits and what the runs left untested to the report."""
        report, given = self._pair.report, self._pair.settings.limits or {}
        metrics = [metric for metrics in self._metrics.values() for metric in metrics]
        report.metrics = [metric for metric in metrics if metric.value is not None]
        measured = {metric.name for metric in report.metrics}
        for metric in metrics:
            if metric.value is None and (metric.name in given.get(metric.output, ()) or metric.name not in measured):
                problem = f"it has no {metric.name} to put a limit on"
                report.checks.append(RunCheck(ALL_RUNS, metric.output, "limit", "unverified", problem))
            elif metric.problem and metric.name != "rel_l2":  # which each run has been checked for
                report.checks.append(RunCheck(ALL_RUNS, metric.output, "limit", "fail", metric.problem))
        self._note_trivial_outputs()
        report.unexercised += self._pair.samples.list_unreached()
        for name, (only,) in self._inputs.items() if self._pair.settings.samples.inputs is None else ():
            report.unexercised += [] if only is None else [f"the input {name}, with any other value than {only:g}"]

    def _note_trivial_outputs(self) -> None:
        """Warn of outputs that are empty, constant or NaN in every run.

        One that is empty or the same constant in every run leaves nothing verified, unless another output varies.
        """
        report, dull = self._pair.report, {}
        for name, states in self._states.items():
            if "" not in states:
                dull[name] = " or ".join(sorted(states))
                report.warnings.append(
                    f"the output {name} is {dull[name]} on these inputs, so its agreement means little"
                )
                report.unexercised.append(f"the output {name}, which is always {dull[name]}")
        void = {"empty"} if self._pair.settings.samples.inputs is not None else {"empty", "all NaN"}
        blank = [name for name, states in self._states.items() if states <= void]
        has_varied = len(report.runs) > 1 and {None} in self._inputs.values()
        if self._pair.settings.samples.inputs is None or has_varied:  # one plain sample may be meant to give a constant
            blank += [name for name, seen in self._constants.items() if len(seen) == 1 and None not in seen]
        if blank and len(dull) == len(self._states):
            remedy = "give inputs that make it compute something with --inputs"
            cause = f"the output {blank[0]} is {dull[blank[0]]} in every run, so there is nothing to agree on; {remedy}"
            report.obstacle = report.obstacle or printable(cause)


def _may_differ(want: Array, limits: Mapping[str, float]) -> bool:
    return is_exact(want.dtype) and not limits.keys().isdisjoint(["iou", "top1", "error"])


def _describe_triviality(array: Array) -> str:
    """Say why agreement on `array` proves little, or return "" if it has something to show."""
    if not array.size:
        return "empty"
    if (array != array).all():
        return "all NaN"
    return "constant" if (array.size > 1 or not array.any()) and (array == array.flat[0]).all() else ""
