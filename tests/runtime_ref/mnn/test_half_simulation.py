"""The simulation of half precision rounds as MNN's ARM build does."""

import inspect

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.runtime_ref.mnn import half_products
from onnx2mnn.runtime_ref.mnn.call import KERNELS
from onnx2mnn.runtime_ref.mnn.half_kernels import ARM_KERNELS
from onnx2mnn.runtime_ref.mnn.precision import HalfRounder, round_to_half
from tests.converter.optimize.half.models import Model, normal
from tests.harness.arm import needs_arm
from tests.harness.half import on_arm, simulate

POSITIVE = np.exp(normal(512, deviation=3))
SAME_BITS = {
    "reciprocal": Model("(float[512] x) => (y) <float one = {1}> { y = Reciprocal(x) }", [{"x": POSITIVE}]),
    "reciprocal root": Model("(float[512] x) => (y) { r = Sqrt(x) y = Reciprocal(r) }", [{"x": POSITIVE}]),
    "overflow": Model("(float[4] x) => (y) { y = Mul(x, x) }", [{"x": [1e6, 300, -np.inf, 255]}]),
    "clamped function": Model("(float[3] x) => (y) { y = Log(x) }", [{"x": [0, 1, 1e9]}]),
    "running sum": Model("(float[3000] x) => (y) <int64 a = {0}> { y = CumSum(x, a) }", [{"x": [1] * 3000}]),
    "float32 sum": Model("(float[3000] x) => (y) { y = ReduceSum(x) }", [{"x": [1] * 3000}]),
    "short product": Model("(float[5,40] a, float[40,8] b) => (y) { y = MatMul(a, b) }", [{}]),
}
IMAGE = "(float[1,32,32,32] x) => (y)"
SAME_ERROR = {
    "winograd": Model(f"{IMAGE} {{ y = Conv<pads=[1,1,1,1]>(x, w) }}", [{}], {"w": normal(32, 32, 3, 3)}),
    "strided": Model(f"{IMAGE} {{ y = Conv<strides=[2,2]>(x, w) }}", [{}], {"w": normal(64, 32, 3, 3)}),
    "long product": Model("(float[16,1536] x) => (y) { y = MatMul(x, w) }", [{}], {"w": normal(1536, 128)}),
    "stalling product": Model(
        "(float[8,6000] x) => (y) { y = MatMul(x, w) }",
        [{"x": normal(8, 6000, mean=1, deviation=0.1)}],
        {"w": normal(6000, 64, mean=1, deviation=0.1)},
    ),
    "pool": Model(f"{IMAGE} {{ y = GlobalAveragePool(x) }}", [{"x": normal(1, 32, 32, 32, mean=2, deviation=0.3)}]),
    "sigmoid": Model("(float[512] x) => (y) { y = Sigmoid(x) }", [{}]),
    "lstm": Model(
        "(float[40,1,16] x) => (y) { y = LSTM<hidden_size=16>(x, w, r) }",
        [{}],
        {"w": normal(1, 64, 16, deviation=0.3), "r": normal(1, 64, 16, deviation=0.2)},
    ),
}


def outputs(case, tmp_path):
    """The output on the device, in the simulation and on ONNX Runtime."""
    model, calls, expected = case.build()
    path = onnx2mnn.convert(model, tmp_path / "model.mnn").path
    return on_arm(path, calls)[0]["y"], simulate(path, calls)[0]["y"], expected[0]["y"]


def test_large_arrays_round_as_small_ones_do():
    x = (normal(50_000) * np.exp(normal(50_000, deviation=6))).clip(-65504, 65504)
    x[:4] = 2049, 2051, 2.0**-25, 3 * 2.0**-25
    np.testing.assert_array_equal(round_to_half(x), x.astype(np.float16))


@needs_arm
def test_it_gives_the_devices_bits_or_an_error_of_the_same_size(tmp_path):
    for name, case in SAME_BITS.items():
        device, simulated, _ = outputs(case, tmp_path)
        np.testing.assert_array_equal(simulated, device, name)
    ratios = {}
    for name, case in SAME_ERROR.items():
        device, simulated, exact = outputs(case, tmp_path)
        ratios[name] = np.linalg.norm(simulated - exact) / np.linalg.norm(device - exact)
    assert all(0.75 < ratio < 1.5 for ratio in ratios.values()), ratios


def test_a_long_product_in_blocks_stalls_as_it_does_term_by_term(monkeypatch):
    rng, rounder = np.random.default_rng(0), HalfRounder(True, 1, keeps_losses=False)
    a, b = np.full((2, 40, 3000), 2.0**-11, np.float32), round_to_half(rng.uniform(1, 2, (3000, 24)).astype("f4"))
    b[:, 0] = 1  # which makes every sum from 1 on a tie
    monkeypatch.setattr(half_products, "_CACHED_VALUES", 24 * 30)
    in_blocks = half_products.half_matmul(rounder, a, b)
    monkeypatch.setattr(half_products, "_LONG_SUM", 4000)
    assert np.array_equal(in_blocks, half_products.half_matmul(rounder, a, b)) and in_blocks[0, 0, 0] == 1


@pytest.mark.parametrize("kind", ARM_KERNELS)
def test_an_arm_kernel_takes_the_operands_of_the_usual_one(kind):
    arm, usual = (inspect.signature(function) for function in (ARM_KERNELS[kind], KERNELS[kind].function))
    assert len(arm.parameters) == len(usual.parameters)
