"""Measures the runs of a file with state. In a sequence each model runs on its own state, as it would in an app."""

from __future__ import annotations

from onnx2mnn.converter.runners.state import StateCarrier
from onnx2mnn.converter.verify.cases import ReferenceRun
from onnx2mnn.converter.verify.measuring import RunMeasurement, measure_run
from onnx2mnn.converter.verify.running import ModelPair


class SequenceMeter:
    """Measures each run of a verification, and keeps the state that the file has come to."""

    def __init__(self, pair: ModelPair) -> None:
        self._pair, self._carrier = pair, StateCarrier(pair.mnn.state)

    def measure(self, case: ReferenceRun) -> tuple[RunMeasurement, bool]:
        """Return the measurement of a run, and whether it fails only for the error of earlier steps.

        A step that fails on the ONNX model's state too is returned as that run, in which a faulty node can be found.
        """
        data = case.sample
        feeds = {name: array for name, array in data.feeds.items() if name not in case.carried}
        measured = measure_run(self._pair, data._replace(feeds=self._carrier.complete(feeds)), case.outputs)
        self._carrier.advance(measured.got)
        if not case.carried or not _has_failed(measured):
            return measured, False
        if _has_failed(alone := measure_run(self._pair, data, case.outputs)):
            return alone, False
        cause = "; the step is right by itself, so this has built up through the state"
        checks = [x._replace(problem=x.problem + cause) if x.status == "fail" else x for x in measured.checks]
        return measured._replace(checks=checks), True


def _has_failed(measured: RunMeasurement) -> bool:
    return any(check.status == "fail" for check in measured.checks)
