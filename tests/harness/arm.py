"""MNN's ARM build, in an emulated Python that stays warm between calls. `build_arm.py` builds that Python."""

import os

import numpy as np
import pytest

from tests.harness.runtime import run_on_runtime

ARM_PYTHON = os.environ.get("ONNX2MNN_ARM_PYTHON")
needs_arm = pytest.mark.skipif(
    not ARM_PYTHON, reason="set ONNX2MNN_ARM_PYTHON to the Python that tests/harness/build_arm.py builds; it needs qemu"
)


def _plain(array):
    """The far side has no ml_dtypes, so bfloat16, int4 and the like travel as the runtime stores them."""
    array = np.asarray(array)
    return array if array.dtype.isbuiltin == 1 else array.astype("int32" if "int" in array.dtype.name else "float32")


def run_on_arm(path, data_sets, precision="fp32", timeout=300):
    """What `run_on_runtime` returns or raises, on ARM. `precision="fp16"` is the runtime's `Precision_Low`."""
    data_sets = [{name: _plain(array) for name, array in feeds.items()} for feeds in data_sets]
    return run_on_runtime(path, data_sets, precision, python=ARM_PYTHON, timeout=timeout)
