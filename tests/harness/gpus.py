"""MNN's GPU backends, each in a Python of its own. No wheel for Linux has them, so they are built by hand."""

import os
from pathlib import Path

import pytest

from tests.harness.runtime import run_on_runtime

PYTHONS = os.environ.get("ONNX2MNN_GPU_PYTHONS")
KERNEL_SETS = {
    "opencl-buffers": ("opencl", {"backend": 3, "numThread": 65}),
    "opencl-images": ("opencl", {"backend": 3, "numThread": 129}),
    "vulkan-buffers": ("vulkan-buffer", {"backend": 7, "numThread": 1}),
    "vulkan-images": ("vulkan-image", {"backend": 7, "numThread": 1}),
}
"""For each set of kernels: the command in `PYTHONS` that has it, and how the runtime is asked for it."""
needs_gpus = pytest.mark.skipif(
    not PYTHONS, reason="set ONNX2MNN_GPU_PYTHONS to a folder of the commands opencl, vulkan-buffer and vulkan-image"
)


def python_of(kernels):
    return str(Path(PYTHONS, KERNEL_SETS[kernels][0]))


def run_on_gpu(path, data_sets, kernels, precision="fp32", low_memory=False, **how):
    """What `run_on_runtime` returns or raises, on one of the `KERNEL_SETS`.

    A process keeps the memory kind, the precision and the memory mode that it was first asked for, so each has its own.
    """
    how |= {"python": python_of(kernels), "apart": (kernels, precision, low_memory)}
    settings = KERNEL_SETS[kernels][1] | ({"memory": 2} if low_memory else {})
    return run_on_runtime(path, data_sets, precision, settings, **how)
