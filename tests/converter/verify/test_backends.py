"""`verify` and `bench` run a file on a GPU backend, and never on the CPU in its place."""

import sys

import pytest

import onnx2mnn
from tests.harness.gpus import needs_gpus, python_of
from tests.support import model_of

MODEL = model_of("g (float[3] x) => (y) { n = Neg(x) [tiny] s = Mul(n, n) [log] y = Log(s) }")
TINY = [{"x": [1e-5, 1, 2]}]
without_gpus = pytest.mark.skipif(sys.platform == "darwin", reason="the wheel for macOS has Metal")


@without_gpus
@pytest.mark.parametrize("backend", ["opencl", "vulkan", "metal"])
def test_a_missing_backend_verifies_and_times_nothing(backend, tmp_path):
    path = onnx2mnn.convert(MODEL, tmp_path / "m.mnn", target="gpu").path
    report = onnx2mnn.verify(MODEL, path, backend=backend)
    assert report.status == "unverified" and f"has no backend {backend}" in report.obstacle
    with pytest.raises(onnx2mnn.CannotVerifyError, match="has no backend"):
        onnx2mnn.bench(path, backend=backend)


def test_the_bundled_executor_has_no_backend(tmp_path):
    with pytest.raises(onnx2mnn.UsageError, match="a backend runs the real MNN"):
        onnx2mnn.verify(MODEL, tmp_path / "m.mnn", backend="opencl", mnn_engine="reference")


@needs_gpus
@pytest.mark.parametrize(("backend", "kernels"), [("opencl-images", "opencl-images"), ("vulkan", "vulkan-buffers")])
def test_the_faulty_node_is_found_on_the_backend(backend, kernels, tmp_path):
    where = {"backend": backend, "mnn_python": python_of(kernels)}
    report = onnx2mnn.verify(MODEL, onnx2mnn.convert(MODEL, tmp_path / "cpu.mnn").path, inputs=TINY, **where)
    assert report.status == "fail" and report.first_divergence.node == "log"
    path = onnx2mnn.convert(MODEL, tmp_path / "gpu.mnn", target="gpu").path
    assert onnx2mnn.verify(MODEL, path, inputs=TINY, **where).ok
    assert onnx2mnn.bench(path, seconds=0, **where).backend == backend
