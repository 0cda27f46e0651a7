"""A file's bytes do not depend on the number of BLAS threads in the process that converts it."""

import numpy as np
import onnx
import pytest
import threadpoolctl

import onnx2mnn
from onnx2mnn.converter.io.blas import limit_blas_threads
from tests.converter.optimize.bit_widths.models import images, network


def threads():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}


def product_of_constants():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[1, 203] x) => (float[1, 197] y) '
        "{ w = MatMul(a, b) y = MatMul(x, w) }"
    )
    random = np.random.default_rng(0)
    for name, shape in ("a", (203, 1001)), ("b", (1001, 197)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(size=shape).astype("f4"), name))
    return model


@pytest.mark.parametrize(
    ("model", "options"), [(product_of_constants, {}), (network, {"int8": True, "inputs": images(8)})]
)
def test_any_number_of_threads_gives_the_same_bytes(model, options, tmp_path):
    files = set()
    for count in 1, 2, 3:
        with threadpoolctl.threadpool_limits(count, "blas"):
            files.add(onnx2mnn.convert(model(), tmp_path / "m.mnn", **options).path.read_bytes())
    assert len(files) == 1


def test_the_last_of_two_overlapping_conversions_gives_the_threads_back():
    if not threads():
        pytest.skip("this BLAS has no number of threads to set")
    with threadpoolctl.threadpool_limits(3, "blas"):
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {3}
