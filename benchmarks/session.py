"""Convert each case and run it through MNN's Session (Interpreter) API, as most apps do. Exits 1 on a difference."""

from __future__ import annotations

import argparse
import collections
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import MNN
import numpy as np

import onnx2mnn
from tests.harness.folders import cases_in, difference, read_tensors, settings_of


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
        self.interpreter.runSession(self.session)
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


def faults_in(case: Path, session: Session) -> list[str]:
    settings = settings_of(case)
    faults = []
    for data_set in sorted(case.glob("test_data_set_*")):
        expected = dict(read_tensors(data_set, "output"))
        got = session.run(dict(read_tensors(data_set, "input")), expected)
        found = {name: difference(got[name], want, settings) for name, want in expected.items()}
        faults += [f"{data_set.name} {name}: {fault}" for name, fault in found.items() if fault]
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="cases, or folders that hold cases")
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--profile", action="store_true", help="also print the time that each type of op takes")
    options = parser.parse_args()
    passed = []
    for case in cases_in(options.folders):
        with tempfile.TemporaryDirectory() as scratch:
            done = onnx2mnn.convert(case / "model.onnx", Path(scratch, "model.mnn"))
            if any(note.topic == "module-api" for note in done.notes):
                print(f"{case.name}: needs the Module API")
                continue
            session = Session(done.path, options.threads)
            faults = faults_in(case, session)
            passed.append(not faults)
            print(f"{case.name}: {'; '.join(faults) or 'match'}", flush=True)
            if options.profile:
                times = session.profile(dict(read_tensors(case / "test_data_set_0", "input")))
                print(f"  {sum(times.values()):.1f} ms:", ", ".join(f"{kind} {ms:.1f}" for kind, ms in times.items()))
    print(f"{sum(passed)}/{len(passed)} match through the Session API on {options.threads} threads")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
