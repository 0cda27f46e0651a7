"""The com.microsoft operators of hybrid language models."""

import numpy as np
import pytest

from tests.support import assert_converts, assert_refused


@pytest.mark.parametrize(
    ("attributes", "x", "past"),
    [
        ('activation="silu"', "b,4,n", "b,4,2"),
        ("dilation=2", "b,4,n", "b,4,4"),
        ("channels_last=1", "b,n,2,2", "b,2,2,2"),
    ],
)
def test_causal_convolution(attributes, x, past):
    text = f"""g (float[{x}] x, float[{past}] past) => (y, state) {{
        y, state = com.microsoft.CausalConvWithState<{attributes}>(x, w, bias, past) }}"""
    assert_converts(text, {"n": 5}, {"n": 1}, weights={"w": (4, 1, 3), "bias": (4,)})


@pytest.mark.parametrize(("queries", "keys", "values", "decays"), [(2, 2, 4, 4), (4, 2, 2, 6), (4, 1, 2, 2)])
def test_linear_attention_repeats_the_heads_that_are_fewer(queries, keys, values, decays):
    text = f"""g (float[b,n,{3 * queries}] q, float[b,n,{3 * keys}] k, float[b,n,{2 * values}] v,
                  float[b,{values},3,2] past, float[b,n,{decays}] a, float[b,n,{values}] r) => (y, state) {{
        decay = com.microsoft.LinearAttentionGate(a, bias, scale)
        rate = Sigmoid(r)
        y, state = com.microsoft.LinearAttention<q_num_heads={queries}, kv_num_heads={values}>(
            q, k, v, past, decay, rate) }}"""
    weights = {"bias": (decays,), "scale": np.full(decays, -0.5, np.float32)}
    assert_converts(text, {"n": 4}, {"n": 1}, weights=weights)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gates_and_the_gated_norm(activation):
    text = f"""g (float[b,n,8] x, float[b,n,8] z) => (y, decay, rate) {{
        decay, rate = com.microsoft.LinearAttentionGate(x, bias, bias, z)
        y = com.microsoft.GatedRMSNorm<activation="{activation}">(x, scale, z) }}"""
    assert_converts(text, weights={"scale": (4,), "bias": (8,)})


@pytest.mark.parametrize(
    ("attributes", "x"),
    [
        ("mrope_layout=1, num_heads=2, rotary_embedding_dim=12, scale=0.5", "1,4,32"),
        ("interleaved=1", "1,2,4,12"),
        ("num_heads=2", "1,4,24"),
    ],
)
def test_each_pair_is_rotated_by_one_of_three_positions(attributes, x):
    text = f"""g (float[{x}] x, int64[3,1,4] at) => (y) {{
        y = com.microsoft.MRotaryEmbedding<mrope_section=[3,2,1], {attributes}>(x, at, cos, sin) }}"""
    assert_converts(text, {"at": np.arange(12).reshape(3, 1, 4)}, weights={"cos": (12, 6), "sin": (12, 6)})


def test_a_window_of_states_is_refused():
    text = """g (float[1,4,n] x, float[4,1,3] w) => (y, s) {
        y, s = com.microsoft.CausalConvWithState<state_window=2>(x, w) }"""
    assert_refused(text, "state_window")
