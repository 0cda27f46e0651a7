"""The real runtime through its Session API."""

from __future__ import annotations

import collections
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import MNN
import numpy as np

from tests.harness.child import call_in_child


class Session:
    def __init__(self, model: Path, threads: int) -> None:
        self.interpreter = MNN.Interpreter(str(model))
        self.session = self.interpreter.createSession({"numThread": threads})

    def feed(self, feeds: Mapping[str, np.ndarray]) -> None:
        tensors = self.interpreter.getSessionInputAll(self.session)
        for name, tensor in tensors.items():
            self.interpreter.resizeTensor(tensor, feeds[name].shape)
        self.interpreter.resizeSession(self.session)
        for name, tensor in tensors.items():
            if feeds[name].size:
                tensor.copyFrom(_host(feeds[name]))

    def run(self, feeds: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """`outputs` says which to fetch, and whether as floats or integers."""
        self.feed(feeds)
        if status := self.interpreter.runSession(self.session):
            raise RuntimeError(f"the session failed with status {status}")
        results = {}
        for name, like in outputs.items():
            tensor = self.interpreter.getSessionOutput(self.session, name)
            host = _host(np.zeros(tensor.getShape(), like.dtype))
            tensor.copyToHostTensor(host)
            results[name] = np.array(host.getNumpyData()).reshape(tensor.getShape())
        return results

    def profile(self, feeds: Mapping[str, np.ndarray], rounds: int = 10) -> dict[str, float]:
        """Milliseconds by type of op, from each op's best time."""
        runs: list[list[tuple[float, str]]] = []
        started = [0.0]

        def before(*_: Any) -> bool:
            started[0] = time.perf_counter()
            return True

        def after(_: Any, op: Any) -> bool:
            runs[-1].append((time.perf_counter() - started[0], op.getType()))
            return True

        for _ in range(rounds):
            runs.append([])
            self.feed(feeds)
            self.interpreter.runSessionWithCallBackInfo(self.session, before, after)
        totals: dict[str, float] = collections.defaultdict(float)
        for seconds, kind in map(min, zip(*runs)):
            totals[kind] += 1000 * seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))


def _host(array: np.ndarray) -> Any:
    kind, dtype = (MNN.Halide_Type_Float, np.float32) if array.dtype.kind == "f" else (MNN.Halide_Type_Int, np.int32)
    return MNN.Tensor(array.shape, kind, np.array(array, dtype).ravel(), MNN.Tensor_DimensionType_Caffe)


def _run_here(path, feeds, outputs):
    return Session(path, 1).run(feeds, outputs)


def run_on_session(path, feeds, outputs):
    """`Session.run`, in a child process."""
    return call_in_child("MNN", _run_here, str(path), feeds, outputs)
