"""A default file divides exactly on a build with fast math. The 3.0.0 wheel is one, and stands in for that of iOS."""

import sys

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.schema.file import read_model
from tests.harness.old_release import OLD_PYTHON, needs_old
from tests.harness.onnx_runtime import try_onnxruntime
from tests.harness.runtime import run_on_runtime
from tests.support import assert_converts, assert_runs_close, feeds_for, model_of, op_counts

on_both_builds = pytest.mark.parametrize(
    "python", [pytest.param(sys.executable, id="exact"), pytest.param(OLD_PYTHON, id="fast", marks=needs_old)]
)
MULTIPLES = [{"x": np.arange(-32, 32).reshape(2, 32) * np.float32(d), "d": [d]} for d in (41, 47, 61, 0.1, 1 / 3)]


def assert_equal_to_onnx(text, runs, python, folder):
    model = model_of(text)
    calls = [feeds_for(model, given) for given in runs]
    path = onnx2mnn.convert(model, folder / "model.mnn").path
    assert_runs_close(run_on_runtime(path, calls, python=python), try_onnxruntime(model, calls), "MNN", 0, 0)


@on_both_builds
@pytest.mark.parametrize(
    "jump",
    [
        "y = Floor(q)",
        "y = Ceil(q)",
        "y = Cast<to=7>(q)",
        "y = GreaterOrEqual(q, one)",
        "y = Equal(q, one)",
        "s = Add(q, half) y = Round(s)",
        "t = Transpose(q) s = Sub(t, one) y = Sign(s)",
    ],
)
@pytest.mark.parametrize("divisor", ["d", "c", "column"])
def test_a_jump_after_a_quotient(jump, divisor, python, tmp_path):
    constants = "float one = {1}, float half = {0.5}, float c = {41}, float[2,1] column = {47, 61}"
    text = f"g (float[2,N] x, float[1] d) => (y) <{constants}> {{ q = Div(x, {divisor}) {jump} }}"
    assert_equal_to_onnx(text, MULTIPLES, python, tmp_path)


@on_both_builds
def test_the_quotient_has_every_bit_at_any_size(python, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=20000) * 10.0 ** rng.integers(-6, 10, 20000)
    text = "g (float[N] x, float[1] d) => (q, y) { q = Div(x, d) y = Floor(q) }"
    assert_equal_to_onnx(text, [{"x": x, "d": [d]} for d in rng.normal(size=8) * 30], python, tmp_path)


def test_extreme_quotients_are_the_plain_ones():
    x = [np.inf, -np.inf, np.nan, 3e38, -1e20, 1e-30, -1e-30, 0]
    runs = [{"x": x, "d": [d]} for d in (3, 0, np.inf, 1e-20)]
    assert_converts("g (float[8] x, float[1] d) => (q, y) { q = Div(x, d) y = Ceil(q) }", *runs, rtol=1e-7, atol=0)


@on_both_builds
@pytest.mark.parametrize(
    ("coordinates", "rounding"),
    [("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("align_corners", "ceil")],
)
def test_a_nearest_resize_between_sizes_known_at_run_time(coordinates, rounding, python, tmp_path):
    how = f'mode="nearest", coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
    text = f'g (float[1,1,H,W] x, int64[4] sizes) => (y) {{ y = Resize<{how}>(x, "", "", sizes) }}'
    runs = [{"H": 2, "W": old, "sizes": [1, 1, 2, new]} for old in range(2, 64, 3) for new in range(5, 130, 7)]
    assert_equal_to_onnx(text, runs, python, tmp_path)


def test_a_quotient_that_no_jump_sees_costs_nothing():
    net = assert_converts("g (float[N] x, float[1] d) => (y) { q = Div(x, d) y = Tanh(q) }")
    assert [op.type for op in net.ops if op.name == "Div(q)"] == ["BinaryOp"]


@pytest.mark.parametrize(
    ("body", "target"),
    [("q = Div(x, c) y = Floor(q)", "gpu"), ("q = QuantizeLinear(x, c) y = DequantizeLinear(q, c)", None)],
)
def test_the_cheaper_guard_expands_the_divisor(body, target, tmp_path):
    model = model_of(f"g (float[N] x) => (y) <float c = {{41}}> {{ {body} }}")
    net = read_model(onnx2mnn.convert(model, tmp_path / "model.mnn", target=target).path).net
    (division,) = (op for op in net.ops if op.type == "BinaryOp" and op.main.kind.name == "REALDIV")
    assert next(op.type for op in net.ops if division.inputs[1] in op.outputs) == "BroadcastTo"


def test_indices_are_divided_as_integers():
    """No wheel shows this fault of `FLOORDIV`; it is in the code that Clang makes for iOS."""
    text = "g (uint8[N] x, float[M] scale) => (y) { y = DequantizeLinear<axis=0, block_size=49>(x, scale) }"
    counts = op_counts(assert_converts(text, {"N": 98, "M": 2}))
    assert counts["REALDIV"] and not counts["FLOORDIV"]
