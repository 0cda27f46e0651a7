import numpy as np
import pytest

from onnx2mnn.converter.convert import check_model
from onnx2mnn.transforms.options import Options
from tests.properties.gaps import OPSET_29
from tests.support import assert_converts, assert_refused, model_of, op_counts


def test_scatter_is_exact_at_offsets_that_float32_cannot_hold():
    text = """g (float[1,1] fill, int64[2,1] rows, float[2,3] updates) => (float[2,3] y) {
        x = Expand(fill, shape)
        z = ScatterND(x, rows, updates)
        y = GatherND(z, rows) }"""
    assert_converts(text, {"rows": [[5_600_001], [-1]]}, weights={"shape": [5_600_004, 3]})


def test_scatter_before_opset_11():
    text = "g (float[2,3] x, int64[1,3] i, float[1,3] u) => (float[2,3] y) { y = Scatter(x, i, u) }"
    assert_converts(text, {"i": [[1, 0, 1]]}, opset=9)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min", "mean"])
def test_integer_scatter_is_exact_beyond_float32(reduction):
    text = f"""g (int32[2] x, int64[4] i, int32[4] u) => (int32[2] y) {{
        y = ScatterElements <reduction = "{reduction}"> (x, i, u) }}"""
    run = {"x": [3, -16777217], "i": [0, 1, 0, 0], "u": [16777217, 7, -5, 3]}
    since_29 = {"opset": 29, "onnxruntime_fails": OPSET_29.why} if reduction == "mean" else {}
    assert_converts(text, run, **since_29)


def test_a_nan_update_does_not_disturb_other_maxima():
    text = """g (float[3] x, int64[6] i, float[6] u) => (float[2] y) {
        z = ScatterElements <reduction = "max"> (x, i, u)
        y = Gather(z, kept) }"""
    assert_converts(text, {"i": [0, 0, 2, 1, 0, 1], "u": [9, 4, np.nan, 7, 5, 6]}, weights={"kept": [0, 1]})


@pytest.mark.parametrize("length", ["70000", "n"])
def test_a_long_sort_keeps_ties_in_index_order(length):
    text = f"g (int32[{length}] x) => (int32[n] v, int64[n] i) {{ k = Shape(x) v, i = TopK(x, k) }}"
    assert_converts(text, {"n": 70000})


def test_top_k_sorts_once_if_only_the_values_are_wanted():
    text = 'g (float[2,9] x) => (float[2,3] v) { v, "" = TopK(x, k) }'
    why = "It lets no output of TopK be left out."
    assert op_counts(assert_converts(text, weights={"k": [3]}, onnxruntime_fails=why))["TopKV2"] == 1


def test_top_k_takes_k_as_an_attribute_before_opset_10():
    assert_converts("g (float[9,2] x) => (float[3,2] v, int64[3,2] i) { v, i = TopK <k = 3, axis = 0> (x) }", opset=9)


def test_top_k_and_scatters_run_in_a_session():
    text = """g (float[n,9] x) => (float[n,9] y) {
        v, i = TopK(x, k)
        y = ScatterElements <axis = 1, reduction = "max"> (x, i, v) }"""
    notes = check_model(model_of(text, weights={"k": [3]}), Options()).notes
    assert "module-api" not in [note.topic for note in notes]


def test_unique_does_not_tell_the_zeros_apart():
    text = "g (float[5] x) => (float[n] y, int64[n] i, int64[5] j, int64[n] c) { y, i, j, c = Unique(x) }"
    assert_converts(text, {"x": [0.0, -1.5, -0.0, -2.5, 0.0]})


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("y, i = TopK(x, nine)", "k=9"),
        ("y = GatherND(x, deep)", "tuples"),
        ("y = GatherElements(x, nine)", "rank"),
        ('y = ScatterND <reduction = "xor"> (x, none, x)', "reduction=xor"),
        ("y = ReverseSequence <time_axis = 1> (x, nine)", "first two axes"),
    ],
)
def test_invalid_nodes_are_refused(node, words):
    weights = {"nine": [9], "deep": [[0, 0, 0]], "none": np.zeros(0, np.int64)}
    assert_refused(f"g (float[2,3] x) => (float y) {{ {node} }}", words, weights=weights)


@pytest.mark.parametrize("other", ["more", "one"])
def test_a_computed_zero_in_a_reshape_copies_a_size_that_is_a_sum(other):
    text = f"""g (float[N] x, float[M] more) => (y) <float[1] one = {{1}}, int64[1] rest = {{-1}}> {{
        n = Shape(x) target = Concat<axis=0>(n, rest)
        longer = Concat<axis=0>(x, {other}) y = Reshape(longer, target) }}"""
    assert_converts(text, {"N": 0, "M": 3}, {"N": 1, "M": 3})
