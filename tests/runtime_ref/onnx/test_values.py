"""What ONNX Runtime has no CPU kernel for, or is no guide to: compared with known values or with an equivalent form."""

import math

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from onnx2mnn.runtime_ref.onnx import OnnxExecutor, convolution
from onnx2mnn.runtime_ref.onnx.erf import erf
from tests.runtime_ref.onnx import layer_cases
from tests.runtime_ref.onnx.differential import Dice, assert_same, build, case, check_generator, run_onnxruntime
from tests.runtime_ref.onnx.microsoft_cases import microsoft
from tests.runtime_ref.onnx.text_models import run


@pytest.fixture
def r():
    return Dice("values")


def ours(example):
    model, feeds = build(example)
    return list(OnnxExecutor(model).run(feeds).values())


def theirs(example):
    return run_onnxruntime(*build(example))


@pytest.mark.parametrize(("dtype", "ulps"), [(np.float32, 1), (np.float64, 4)])
def test_erf_is_exact_to_rounding(dtype, ulps):
    x = np.concatenate([np.linspace(-7, 7, 40001), np.logspace(-30, 0, 999), [np.inf, -np.inf]]).astype(dtype)
    np.testing.assert_array_max_ulp(erf(x), np.array([math.erf(v) for v in x], dtype), ulps)
    assert np.isnan(erf(np.array(np.nan, dtype)))


def test_halves_are_rounded_by_a_cast_and_not_between_nodes():
    text = """g (float x) => (float16 rounded, float kept, float trip) <float one = {1}> {
        h = Cast <to = 10> (x)
        unit = Cast <to = 10> (one)
        rounded = Add (h, unit)
        moved = Transpose (rounded)
        back = Sub (moved, unit)
        kept = Cast <to = 1> (back)
        trip = Cast <to = 1> (h) }"""
    rounded, kept, trip = run(text, x=np.float32(1e-4))
    assert (type(rounded), rounded.dtype, rounded) == (np.ndarray, np.float16, 1)
    assert trip == np.float16(1e-4) and kept == pytest.approx(trip, rel=1e-3)


@pytest.mark.parametrize("bits", [8, 20, 30])
def test_integer_products_are_exact(r, bits):
    a, b = r.integers(-(2**bits), 2**bits, 2, 4, 4)
    assert_same(ours(case("MatMul", 13, a, b))[0] - a @ b, 0 * a)


def test_convolution_in_many_pieces(monkeypatch):
    monkeypatch.setattr(convolution, "_COLUMN_BYTES", 1000)
    check_generator(layer_cases.conv)


def test_a_dilated_average_counts_its_overhang_as_the_standard_does():
    example = case("AveragePool", 19, np.ones((1, 1, 4), np.float32), kernel_shape=[2], strides=[2], dilations=[2])
    example.attributes.update(ceil_mode=1, count_include_pad=1)
    assert ours(example)[0].tolist() == [[[1, 0.5]]]


NEWER_THAN_ONNXRUNTIME = {
    "window": lambda r: case("Attention", 25, *r.floats(3, 2, 2, 5, 4), left_window_size=1, right_window_size=2),
    "scatter mean": lambda r: case("ScatterND", 29, [-3, 1], [[0], [0]], [-4, -1], reduction="mean"),
    "gemm": lambda r: case("Gemm", 29, r.floats(2, 4, 3), r.floats(4, 5), r.floats(5), transA=1),
    "hamming": lambda r: case("HammingWindow", 29, np.int64(7)),
    "swiglu": lambda r: case("SwiGLU", 28, *r.floats(2, 3, 4), alpha=0.7),
    "col2im": lambda r: case("Col2Im", 18, r.floats(1, 8, 12), [4, 4, 4], [2, 2, 2], dilations=[2, 2, 1]),
}


@pytest.mark.parametrize("name", NEWER_THAN_ONNXRUNTIME)
def test_agrees_with_the_standards_evaluator(r, name):
    example = NEWER_THAN_ONNXRUNTIME[name](r)
    model, feeds = build(example)
    assert_same(ours(example), ReferenceEvaluator(model).run(None, feeds))


def test_symmetric_resize_centres_what_the_aspect_ratio_rounds_off(r):
    attributes = {"coordinate_transformation_mode": "half_pixel_symmetric", "keep_aspect_ratio_policy": "not_larger"}
    example = case("Resize", 19, r.floats(1, 1, 6, 8), None, None, [2, 1], axes=[2, 3], mode="linear", **attributes)
    assert_same(ours(example), theirs(example))


def test_grouped_matmul(r):
    x, w, groups, bias = r.floats(3, 4), r.floats(2, 4, 5), r.integers(0, 2, 3, 2), r.floats(2, 5)
    want = np.einsum("mk,mskn->msn", x, w[groups]) + bias[groups]
    assert_same(ours(case("GroupedMatMul", 29, x, w, groups, bias)), [want])


def test_flex_attention_applies_its_modifier(r):
    q, k, v = r.floats(3, 1, 2, 3, 4)
    scores = [helper.make_tensor_value_info(name, 1, None) for name in "st"]
    double = helper.make_graph([helper.make_node("Add", ["s", "s"], ["t"])], "double", scores[:1], scores[1:])
    got = ours(case("ai.onnx.preview::FlexAttention", 1, q, k, v, score_mod=double))
    assert_same(got, theirs(case("Attention", 23, q, k, v, scale=1.0)))


def test_a_causal_mask_combines_with_a_padding_mask(r):
    qkv, mask = r.floats(3, 1, 2, 3, 4), np.array([[[[True, True, False]]]])
    assert_same(
        ours(case("Attention", 23, *qkv, mask, is_causal=1)),
        theirs(case("Attention", 23, *qkv, mask & np.tri(3, dtype=bool))),
    )


def test_recurrent_layout_puts_the_batch_first(r):
    x, weights, h = r.floats(3, 2, 4), (r.floats(1, 15, 4), r.floats(1, 15, 5), None, None), r.floats(1, 2, 5)
    y, last = theirs(case("GRU", 14, x, *weights, h, hidden_size=5, outputs=2))
    got = ours(case("GRU", 14, x.swapaxes(0, 1), *weights, h.swapaxes(0, 1), layout=1, outputs=2))
    assert_same(got, [y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)])


def test_channels_last_operators(r):
    x, w, (scale, bias) = r.floats(2, 4, 5, 6), r.floats(4, 2, 3, 2), r.floats(2, 4)
    last = lambda y: np.moveaxis(y, 1, -1)  # noqa: E731
    (want,) = theirs(case("Conv", 11, x, w, bias, group=2))
    assert_same(ours(microsoft("NhwcConv", last(x), last(w), bias, group=2)), [last(want)])
    (want,) = theirs(case("GroupNormalization", 21, x, scale, bias, num_groups=2))
    assert_same(
        ours(microsoft("GroupNorm", last(x), scale, bias, groups=2, activation=1)), [last(want / (1 + np.exp(-want)))]
    )


def test_bias_operators(r):
    (x, skip), bias = r.floats(2, 2, 3, 8), r.floats(8)
    assert_same(ours(microsoft("BiasAdd", x, bias, skip)), [x + bias + skip])
    (gate,) = theirs(microsoft("BiasGelu", x[..., 4:], bias[4:]))
    assert_same(ours(microsoft("BiasSplitGelu", x, bias)), [(x + bias)[..., :4] * gate])


def test_packed_multi_head_attention(r):
    packed, bias = r.floats(2, 3, 2, 3, 4), r.floats(24)
    q, k, v = (packed[:, :, :, i].reshape(2, 3, 8) for i in range(3))
    want = theirs(microsoft("MultiHeadAttention", q, k, v, bias, num_heads=2))
    assert_same(ours(microsoft("MultiHeadAttention", packed, None, None, bias, num_heads=2)), want)
    assert_same(ours(microsoft("MultiHeadAttention", q, packed[:, :, :, 1:], None, bias, num_heads=2)), want)


def test_attention_with_a_shared_buffer(r):
    inputs, buffer = (r.floats(1, 2, 5), r.floats(5, 24), r.floats(24), None), r.floats(2, 1, 2, 7, 4)
    y, present = theirs(microsoft("Attention", *inputs, buffer[:, :, :, :3], num_heads=2, outputs=2))
    got = ours(
        microsoft(
            "Attention", *inputs, buffer, None, np.int32([3]), num_heads=2, past_present_share_buffer=1, outputs=2
        )
    )
    assert_same(got, [y, np.concatenate([present, buffer[:, :, :, 5:]], 3)])


def test_attention_with_its_own_rotation(r):
    x, w = r.floats(1, 3, 5), r.floats(5, 96) / 4
    angles = np.float32(np.outer(range(3), 1e4 ** -(np.arange(16) / 16)))
    q, k, v = np.split(x @ w, 3, -1)
    q, k = (theirs(microsoft("RotaryEmbedding", part, [0], np.cos(angles), np.sin(angles)))[0] for part in (q, k))
    assert_same(
        ours(microsoft("Attention", x, w, num_heads=1, do_rotary=1)),
        theirs(microsoft("MultiHeadAttention", q, k, v, num_heads=1)),
    )


def test_beams_choose_their_past(r):
    qkv, cache, beams = r.floats(3, 2, 1, 4), r.floats(2, 2, 1, 4, 4), np.int32([[[1, 0, 0, 0], [1, 1, 0, 0]]])
    chosen = np.take_along_axis(cache, beams.reshape(1, 2, 1, 4, 1), 1)[:, :, :, :3]
    want = theirs(microsoft("MultiHeadAttention", *qkv, None, None, None, *chosen, num_heads=1, outputs=3))
    got = ours(microsoft("MultiHeadAttention", *qkv, None, None, None, *cache, np.int32([3]), beams, num_heads=1))
    assert_same(got, want[:1])


def test_group_query_attention_with_norms_and_a_padded_chunk(r):
    (q, k, v), cache, norms = r.floats(3, 1, 3, 8), r.floats(2, 1, 1, 2, 8), r.floats(2, 8)
    heads, lengths = {"num_heads": 1, "kv_num_heads": 1, "outputs": 3}, (np.int32([3]), np.int32(4))
    normed = [theirs(case("RMSNormalization", 23, x[:, :2], w, epsilon=1e-6))[0] for x, w in zip((q, k), norms)]
    want = theirs(microsoft("GroupQueryAttention", *normed, v[:, :2], *cache, *lengths, **heads))
    y, *present = ours(
        microsoft("GroupQueryAttention", q, k, v, *cache, *lengths, *[None] * 7, *norms, np.int32([2]), **heads)
    )
    assert_same([y[:, :2], *present], want)
