"""Judging a file in half precision, on the simulation and on MNN's ARM build."""

import numpy as np

from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import MnnExecutor, RuntimeFault
from onnx2mnn.schema.file import read_model
from tests.harness.arm import run_on_arm
from tests.harness.child import ChildFailed
from tests.harness.folders import difference


def is_close_in_half(got, want, settings):
    """Floats are within 2% of themselves plus 1% of the output's peak, unless a case's `settings` allow more."""
    if "float" in (want := np.asarray(want)).dtype.name:
        want = want.astype(np.float64)
        peak = min(max(np.abs(want[np.isfinite(want)]).max(initial=0), 1e-3), 1e4)
        limits = {"rtol": 2e-2, "atol": 1e-2 * peak}
        settings = settings | {key: max(limit, settings.get(key, 0)) for key, limit in limits.items()}
    return not difference(got, want if want.dtype.isbuiltin == 1 else want.astype(np.int64), settings)


def simulate(path, calls):
    executor = MnnExecutor(read_model(path), precision="fp16")
    return [executor.run(feeds) for feeds in calls]


def on_arm(path, calls):
    return run_on_arm(path, calls, "fp16")


def holds(run, path, calls, expected, settings=None):
    """Whether the engine `run`, which is `simulate` or `on_arm`, gives the `expected` outputs for every call."""
    try:
        runs = run(path, calls)
    except (ChildFailed, RuntimeFault, CannotVerifyError):
        return False
    return all(
        is_close_in_half(got[name], want[name], settings or {}) for got, want in zip(runs, expected) for name in want
    )
