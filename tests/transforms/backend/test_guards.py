"""Each of the runtime's traps, with values that spring it, and the proofs that make a guard needless."""

import numpy as np
import pytest

from onnx2mnn.converter.convert import check_model
from onnx2mnn.transforms.options import Options
from tests.properties.gaps import FLUSHED_PROBABILITIES
from tests.support import assert_converts, assert_refused, model_of, op_counts

NAN, INF = float("nan"), float("inf")
INT64_MAX = 2**63 - 1


@pytest.mark.parametrize("op", ["Mul", "Max", "Min"])
def test_integers_past_2_to_the_24_stay_exact(op):
    feeds = {"a": [[16777217, -16777219, 46339]], "b": [[1], [-3]]}
    assert_converts(f"g (int32[1,3] a, int32[2,1] b) => (y) {{ y = {op}(a, b) }}", feeds)


def test_the_magnitude_of_an_integer_past_2_to_the_24_stays_exact():
    assert_converts("g (int32[3] x) => (y) { y = Abs(x) }", {"x": [-16777217, 2**31 - 1, 1 - 2**31]})


def test_small_integers_need_no_guard():
    text = "g (uint8[3] a, uint8[3] b) => (y) { p = Cast<to=6>(a) q = Cast<to=6>(b) y = Mul(p, q) }"
    assert op_counts(assert_converts(text, {"a": [255, 3, 0], "b": [255, 9, 1]}))["MUL"] == 1


@pytest.mark.parametrize("op", ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"])
def test_comparisons_of_negative_floats_zeros_and_nan(op):
    feeds = {"a": [-2, -1, NAN, -0.0, NAN, -INF], "b": [-1, -2, NAN, 0.0, 1, -INF]}
    assert_converts(f"g (float[6] a, float[6] b) => (y) {{ y = {op}(a, b) }}", feeds)


def test_round_takes_halves_to_even():
    x = [0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, 4194304.5, 8388607.5, 1e30, -INF, NAN]
    assert_converts("g (float[11] x) => (y) { y = Round(x) }", {"x": x}, rtol=0, atol=0)


def test_exp_overflows_and_underflows():
    assert_converts("g (float[5] x) => (y) { y = Exp(x) }", {"x": [88.5, 100, -200, INF, -INF]}, rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul"])
def test_narrow_integers_wrap(op, dtype):
    info = np.iinfo(dtype)
    feeds = {"a": [info.max, info.min, 100], "b": [info.max, info.max, 101]}
    assert_converts(f"g ({dtype}[3] a, {dtype}[3] b) => (y) {{ y = {op}(a, b) }}", feeds)


def test_where_broadcasts_its_last_operand():
    assert_converts("g (bool[N,4] c, float[N,4] a, float[4] b) => (y) { y = Where(c, a, b) }")


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin", "ReduceSum", "ReduceProd"])
def test_reducing_an_axis_that_turns_out_empty(op):
    text = f"g (float[2,N,M] x) => (y) <int64[2] axes = {{1, 2}}> {{ y = {op}(x, axes) }}"
    assert_converts(text, {"N": 2}, {"N": 0}, {"M": 0}, {"N": 1})


def test_negative_indices_wrap():
    assert_converts("g (float[N,2] x, int64[3] i) => (y) { y = Gather(x, i) }", {"N": 4, "i": [-1, 0, -4]})


def test_positions_from_a_range_need_no_wrapping():
    body = "n = Size(v) i = Range(zero, n, one) y = Gather(x, i)"
    net = assert_converts(f"g (float[9,2] x, float[N] v) => (y) <int64 zero = {{0}}, int64 one = {{1}}> {{ {body} }}")
    assert not op_counts(net)["MOD"]


def test_a_real_zero_in_a_computed_shape():
    body = "s = Shape(v) y = Reshape<allowzero=1>(x, s)"
    assert_converts(f"g (float[N,M] x, float[M,N] v) => (y) {{ {body} }}", {"N": 0, "M": 4}, {"N": 2, "M": 4})


def test_int64_max_means_to_the_end_when_it_is_chosen_at_run_time():
    constants = f"int64[1] far = {{{INT64_MAX}}}, int64[1] two = {{2}}, int64[1] zero = {{0}}"
    text = f"g (float[5] x, bool[1] c) => (y) <{constants}> {{ e = Where(c, far, two) y = Slice(x, zero, e) }}"
    assert_converts(text, {"c": [True]}, {"c": [False]})


@pytest.mark.parametrize("op", ["Add", "Mul", "Max"])
def test_a_constant_beyond_int32_is_refused_where_it_would_show(op):
    assert_refused(f"g (int64[2] x) => (y) <int64 big = {{{2**40}}}> {{ y = {op}(x, big) }}", str(2**40), "int32")


def test_a_masked_out_softmax_row_is_nan_to_is_nan():
    text = "g (float[2,3] x) => (y) { p = Softmax(x) y = IsNaN(p) }"
    assert_converts(text, {"x": [[-INF, -INF, -INF], [0, -INF, 1]]})


def test_a_shape_that_depends_on_data_needs_the_module_api():
    text = "g (float[6] x, int64[2] s) => (y) { [turn] y = Reshape(x, s) }"
    (note,) = check_model(model_of(text), Options()).notes
    assert (note.topic, note.nodes) == ("module-api", ("turn",))


def test_a_shape_that_depends_on_shapes_does_not():
    text = "g (float[N] x, float[A,B] v) => (y) { s = Shape(v) y = Reshape(x, s) }"
    assert not check_model(model_of(text), Options()).needs_module_api


def test_exact_rounding_declares_that_it_needs_float32():
    (note,) = check_model(model_of("g (float[2] x) => (y) { t = Tanh(x) y = Round(t) }"), Options()).notes
    assert (note.topic, note.nodes) == ("fp32-only", ("Round(y)",))


def test_a_batch_that_starts_to_broadcast_on_a_later_call():
    runs = {"A": 2, "B": 2}, {"A": 1, "B": 2}, {"A": 3, "B": 1}
    assert_converts("g (float[A,3,2,4] a, float[B,3,4,2] b) => (y) { y = MatMul(a, b) }", *runs)


@pytest.mark.parametrize("batch", ["", "2,"])
def test_a_product_recovers_from_a_call_with_nothing_to_sum(batch):
    runs = {"K": 0}, {"K": 2}, {"K": 0}, {"K": 3}, {"M": 0}, {"K": 1}
    body = "p = MatMul(a, b) y = Transpose(p)"
    assert_converts(f"g (float[{batch}M,K] a, float[{batch}K,2] b) => (y) {{ {body} }}", *runs)


@pytest.mark.parametrize("shape", [(1, 16), (1, 3), (1, 10, 12), (1, 3, 12)])
def test_a_probability_that_is_only_denormal_is_not_zero(shape):
    text = f"g (float{list(shape)} x) => (y) <float zero = {{0}}> {{ p = Softmax <axis=1> (x) y = Equal(p, zero) }}"
    x = np.zeros(shape, np.float32)
    runs = [{"x": np.concatenate([x[:, :1] + 48, x[:, 1:] + 48 - gap], 1)} for gap in (86, 88, 95, 102, 105, np.inf)]
    assert_converts(text, *runs, onnxruntime_gaps=[FLUSHED_PROBABILITIES])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    "window", ["kernel_shape=[2,2]", "kernel_shape=[3,3], strides=[2,2]", "kernel_shape=[1,2], ceil_mode=1"]
)
def test_a_pool_of_an_image_smaller_than_its_window_is_empty(op, window):
    sizes = [(1, 5, 4, 4), (2, 5, 1, 4), (1, 3, 4, 1), (1, 8, 1, 1), (0, 2, 4, 3), (1, 5, 4, 4)]
    sizes += [(0, 2, 0, 1)] * ("ceil" in window)
    text = f"g (float[N,C,H,W] x) => (y) {{ p = {op} <{window}> (x) y = Relu(p) }}"
    assert_converts(text, *(dict(zip("NCHW", shape)) for shape in sizes))


def test_a_resized_image_is_stored_before_a_strided_slice_that_may_be_empty():
    text = """g (float[1,1,H,1] x, int64[1] i) => (y) <float[4] s = {1,1,1,2}, int64[1] end = {9223372036854775807},
        int64[1] axis = {2}, int64[1] step = {3}> {
        r = Resize<mode="linear">(x, , s) y = Slice(r, i, end, axis, step) }"""
    assert_converts(text, {"H": 1, "i": [-4]}, {"H": 2, "i": [4]}, {"H": 90, "i": [0]}, {"H": 400, "i": [400]})


def test_a_pool_whose_padding_holds_a_window_needs_no_guard():
    pool = "MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>"
    text = f"g (float[N,C,H,W] x) => (y) {{ r = Relu(x) y = {pool} (r) }}"
    assert not op_counts(assert_converts(text))["MUL"]


def test_a_mean_of_one_pixel_needs_no_convolution_which_vulkan_would_get_wrong():
    text = "g (float[N,3,H,4] x) => (y) { p = AveragePool<kernel_shape=[1,1], strides=[1,1]>(x) y = Floor(p) }"
    assert not op_counts(assert_converts(text, {"N": 1}, {"N": 4}))["Convolution"]
