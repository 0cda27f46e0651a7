"""Time a call through `InferenceSession` and through the Python example, beside the bare call that `bench` times.

The three take turns in one process, and the figures are medians of the thread's CPU time. It exits with 1 if either
adds more than 10% and more than 50 microseconds, or gives other values than the case has.
"""

from __future__ import annotations

import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx2mnn
from benchmarks.arguments import make_parser
from onnx2mnn.converter.inspection.example_programs import write_example
from onnx2mnn.converter.runners.bundled import BundledMnn
from onnx2mnn.converter.runners.protocol import RunSettings
from onnx2mnn.converter.runners.servers.mnn_runtime import Mnn
from onnx2mnn.schema.file import read_model
from tests.harness.folders import cases_in, difference, read_tensors, settings_of

SHARE, SECONDS = 0.1, 50e-6


def time_in_turns(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Return the median seconds of each call. Each turn starts with an untimed call, which fills the caches."""
    times: list[list[float]] = [[] for _ in calls]
    end = time.thread_time() + seconds
    while len(times[0]) < 5 or time.thread_time() < end:
        for call, taken in zip(calls, times):
            if not taken or taken[-1] < 0.05:
                call()
            start = time.thread_time()
            call()
            taken.append(time.thread_time() - start)
    return list(map(statistics.median, times))


def measure(case: Path, path: Path, seconds: float) -> tuple[list[float], list[str]]:
    """Return the seconds of a bare call, of the session's and of the example's, and any wrong outputs."""
    onnx2mnn.convert(case / "model.onnx", path)
    (script := path.with_suffix(".py")).write_text(write_example(onnx2mnn.inspect(path), [], "python", False)["run.py"])
    session, example, faults = onnx2mnn.InferenceSession(path), runpy.run_path(str(script))["Model"](), []
    for data_set in sorted(case.glob("test_data_set_*"), reverse=True):
        feeds, expected = (dict(read_tensors(data_set, stem)) for stem in ("input", "output"))
        for results in dict(zip(expected, session.run(list(expected), feeds))), example.run(feeds):
            faults += filter(None, (difference(results[name], y, settings_of(case)) for name, y in expected.items()))
    bundled, bare = BundledMnn(), Mnn()
    bundled.load(read_model(path), RunSettings())
    bare.load(str(path), {"precision": "fp32", "threads": 1})
    bare.time_first_call(bundled.executor.narrowed(feeds), list(expected))
    calls = [lambda: bare.time_calls(0), lambda: session.run(None, feeds), lambda: example.run(feeds)]
    return time_in_turns(calls, seconds), faults


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="how long each model is called for")
    options, passed = parser.parse_args(), []
    for case in cases_in(options.folders):
        with tempfile.TemporaryDirectory() as scratch:
            (bare, *others), faults = measure(case, Path(scratch, "model.mnn"), options.seconds)
        passed.append(not faults and max(others) - bare <= max(SHARE * bare, SECONDS))
        cells = (
            f"{name} {1e6 * (x - bare):+8.0f} us = {x / bare:.2f}" for name, x in zip(("session", "example"), others)
        )
        print(f"{case.name:24}{1e3 * bare:10.3f} ms   {'   '.join(cells)}  {'; '.join(faults)}", flush=True)
    print(f"{sum(passed)}/{len(passed)} hold")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
