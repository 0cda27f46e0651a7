import numpy as np
import pytest

import onnx2mnn
from tests.harness.runtime import run_on_runtime
from tests.support import assert_converts, assert_refused, model_of, op_counts


def test_einsum_contracts_through_matmul_without_copies():
    text = """g (float[2,3,4,5] q, float[2,3,6,5] k) => (float[2,3,4,6] y) {
        y = Einsum <equation = "bhid,bhjd->bhij"> (q, k) }"""
    assert op_counts(assert_converts(text)) == {"Input": 2, "MatMul": 1}


def test_einsum_broadcasts_a_size_that_is_1_at_run_time():
    text = 'g (float[2,m] a, float[n,3] b) => (float[2,3] y) { y = Einsum <equation = "ij,jk"> (a, b) }'
    assert_converts(text, {"m": 1, "n": 4}, {"m": 4, "n": 1}, {"m": 4, "n": 4})


@pytest.mark.parametrize("equation", ["i", "ij,jk", "ii", "ij->k", "ij->ii", "i.j", "ijk...", "ij->i->j"])
def test_a_wrong_equation_is_refused(equation):
    assert_refused(f'g (float[2,3] x) => (float y) {{ y = Einsum <equation = "{equation}"> (x) }}', "not valid ONNX")


def test_det_keeps_the_sign_and_small_pivots():
    matrices = [[[0, 1e-7], [1e7, 0]], [[1, 2], [2, 4]], [[0, 1], [0, 2]]]
    assert_converts("g (float[3,2,2] x) => (float[3] y) { y = Det(x) }", {"x": matrices})


@pytest.mark.parametrize(("declared", "length"), [("48000", 48000), ("50021", 50021), ("n", 50021)])
def test_a_long_dft_is_accurate(declared, length):
    text = f"g (float[1,{declared},1] x) => (float[1,m,2] y) {{ y = DFT(x) }}"
    why = "Its long transforms are less accurate than this."
    assert_converts(text, {"n": length}, onnxruntime_fails=why, rtol=0, atol=1e-5 * length**0.5)


@pytest.mark.parametrize("length", [0, -4, 2**40])
def test_an_impossible_dft_length_is_refused(length):
    assert_refused("g (float[1,4,1] x) => (float y) { y = DFT(x, n) }", "dft_length", weights={"n": length})


def test_an_ignored_target_adds_no_loss_even_where_the_score_is_infinite():
    text = "g (float[2,2] x, int64[2] t) => (float y) { y = NegativeLogLikelihoodLoss <ignore_index = -1> (x, t) }"
    assert_converts(text, {"x": [[-np.inf, 0], [-1, -2]], "t": [-1, 1]})


def test_an_image_decoder_is_refused_with_its_cause():
    assert_refused("g (uint8[n] x) => (uint8[h,w,3] y) { y = ImageDecoder(x) }", "decode the image in your app")


def test_an_operator_on_strings_is_refused_with_its_cause():
    assert_refused('g (string[2] x) => (bool[2] y) { y = RegexFullMatch <pattern = "a"> (x) }', "no string tensors")


def test_a_bin_that_cancels_exactly_still_has_a_phase(tmp_path):
    text = """g (float[1,4,1] x) => (y) <int64 re = {0}, int64 im = {1}, int64 nyquist = {2}> {
        z = DFT(x) bin = Gather<axis=1>(z, nyquist) a = Gather<axis=1>(bin, re) c = Gather<axis=1>(bin, im)
        ratio = Div(c, a) y = IsNaN(ratio) }"""
    path = onnx2mnn.convert(model_of(text), tmp_path / "model.mnn").path
    (outputs,) = run_on_runtime(path, [{"x": np.ones((1, 4, 1), np.float32)}])
    assert not outputs["y"].any()


@pytest.mark.parametrize("noop", [0, 1])
def test_a_list_of_axes_that_turns_out_to_be_empty(noop):
    text = f"g (float[2,3] x, int64[K] axes) => (y) {{ y = ReduceSum <noop_with_empty_axes = {noop}> (x, axes) }}"
    assert_converts(text, {"axes": [1]}, {"axes": []}, {"axes": [-1, 0]})


def test_hardmax_of_an_empty_axis():
    assert_converts("g (float[2,0] x) => (y) { y = Hardmax (x) }")
