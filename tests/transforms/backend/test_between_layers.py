"""The faster forms of the ops between two layers give the plain ones' values, also with no target on other backends."""

import numpy as np
import pytest

from onnx2mnn.schema.file import read_model
from tests.harness.arm import needs_arm, run_on_arm
from tests.harness.gpus import KERNEL_SETS, needs_gpus, run_on_gpu
from tests.harness.runtime import run_on_runtime
from tests.support import assert_converts, assert_runs_close, convert_text, op_counts

WEIGHTS = dict(zip(("first", "last"), np.random.default_rng(0).normal(0, 0.3, (2, 8, 8, 1, 1)).astype(np.float32)))
BETWEEN = "g (float[{}] x) => (y) <{}> {{ a = Conv(x, first) {} y = Conv(z, last) }}"
SNAKE = "m = Mul(a, alpha) s = Sin(m) q = Mul(s, s) r = Div(q, alpha) z = Add(a, r)"


def make_snake(alpha=9, shape="N,8,H,W"):
    return BETWEEN.format(shape, f"float alpha = {{{alpha}}}", SNAKE)


def make_repeats(down=2, across=4, shape="1,8,H,W"):
    return BETWEEN.format(shape, f"float[4] s = {{1, 1, {down}, {across}}}", "z = Resize(a, , s)")


@pytest.mark.parametrize(("alpha", "gain"), [(0.01, 1), (1, 1), (-7.5, 1), (9000, 1), (1, 1e11)])
def test_snake_at_any_frequency(alpha, gain):
    calls = {"x": np.random.default_rng(1).normal(0, gain, (2, 8, 3, 200))}, {"N": 0, "H": 1, "W": 1}
    assert not op_counts(assert_converts(make_snake(alpha), *calls, weights=WEIGHTS))["SIN"]


def test_an_angle_with_a_large_exact_part_keeps_its_sine():
    text = """g (float[1,8,30,30] x, float t) => (y) {
        a = Conv(x, first) m = Add(a, t) s = Sin(m) q = Mul(s, s) y = Conv(q, last) }"""
    calls = {"x": np.zeros((1, 8, 30, 30)), "t": 3e6}, {"t": 1}
    assert op_counts(assert_converts(text, *calls, weights=WEIGHTS))["SIN"]


def test_the_squared_sine_keeps_the_digits_of_float32(tmp_path):
    text = "g (float[1,1,1,L] x) => (y) { a = Conv(x, third) s = Sin(a) q = Mul(s, s) y = Conv(q, one) }"
    weights = {"third": np.full((1, 1, 1, 1), 1 / 3, np.float32), "one": np.ones((1, 1, 1, 1), np.float32)}
    path = convert_text(text.replace("L", "9001"), tmp_path, weights=weights)
    x = np.linspace(-20, 20, 9001, dtype=np.float32).reshape(1, 1, 1, -1)
    (got,) = run_on_runtime(path, [{"x": x}])
    assert not op_counts(read_model(path).net)["SIN"]
    np.testing.assert_allclose(got["y"], np.sin((x * weights["third"]).astype(np.float64)) ** 2, 0, 1.5e-6)


@pytest.mark.parametrize(("down", "across"), [(2, 2), (1, 4), (3, 2), (8, 8)])
def test_pixels_are_repeated_by_a_deconvolution(down, across):
    calls = {"H": 3, "W": 5}, {"H": 1, "W": 1}, {"H": 9, "W": 30}
    counts = op_counts(assert_converts(make_repeats(down, across), *calls, weights=WEIGHTS))
    assert (counts["DeconvolutionDepthwise"], counts["Interp"]) == (1, 0)


@pytest.mark.parametrize("make", [make_snake, make_repeats])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_fault_still_spoils_the_output(make, fault, tmp_path):
    x = np.ones((1, 8, 4, 5), np.float32)
    x[0, 2, 3, 4] = fault
    (got,) = run_on_runtime(convert_text(make(), tmp_path, weights=WEIGHTS), [{"x": x}])
    assert np.isnan(got["y"]).all()


@needs_arm
@pytest.mark.parametrize("make", [make_snake, make_repeats])
@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("fp16", 0.01)])
def test_a_file_for_no_target_is_right_on_arm(make, precision, error, tmp_path):
    path = convert_text(make(), tmp_path, weights=WEIGHTS)
    calls = [{"x": np.random.default_rng(1).random((1, 8, 20, 31), np.float32)}]
    (got,), (expected,) = run_on_arm(path, calls, precision), run_on_runtime(path, calls)
    np.testing.assert_allclose(got["y"], expected["y"], 0, error)


@needs_gpus
@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize("make", [make_snake, make_repeats])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_file_for_no_target_is_right_on_a_gpu(make, batch, kernels, tmp_path):
    path = convert_text(make(shape=f"{batch},8,20,30"), tmp_path, weights=WEIGHTS)
    calls = [{"x": np.random.default_rng(1).random((batch, 8, 20, 30), np.float32)}]
    assert_runs_close(run_on_gpu(path, calls, kernels), run_on_runtime(path, calls), kernels)


@pytest.mark.parametrize(("ids", "shape"), [("int64[N,T]", {"N": 2, "T": 3}), ("int64", {})])
def test_an_activation_of_gathered_rows_is_in_the_table(ids, shape):
    text = f"g ({ids} i) => (y) {{ r = Gather(table, i) a = Add(r, bias) y = Gelu(a) }}"
    net = assert_converts(text, shape, weights={"table": (9, 6), "bias": (6,)})
    assert not op_counts(net)["TANH"]


@pytest.mark.parametrize("reduction", ["ReduceMax", "ReduceMin<keepdims=0>"])
@pytest.mark.parametrize("kind", ["float", "int32"])
def test_an_extreme_of_interleaved_phases(reduction, kind):
    text = f"""g ({kind}[2,3,1,5] a, {kind}[2,3,1,5] b) => (y) <int64[3] flat = {{2, 3, 15}}, int64[1] last = {{2}}> {{
        n = Neg(a) j = Concat<axis=2>(a, b, n) t = Transpose<perm=[0,1,3,2]>(j) s = Reshape(t, flat)
        y = {reduction}(s, last) }}"""
    assert not op_counts(assert_converts(text))["Permute"]
