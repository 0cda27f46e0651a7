"""RNN, GRU and LSTM."""

import pytest

from onnx2mnn.converter.convert import check_model
from onnx2mnn.transforms.options import Options
from tests.support import assert_converts, assert_refused, model_of, op_counts

KERNELS = {"RNN": (1, "RNN"), "GRU": (3, "RNNSequenceGRU"), "LSTM": (4, "LSTM")}


def recurrent(op, attributes="", steps="T", operands="", hidden=4):
    gates = KERNELS[op][0] * hidden
    outputs = "y, h, c" if op == "LSTM" else "y, h"
    text = f"""g (float[{steps},N,3] x, int32[N] lens) => ({outputs}) {{
        {outputs} = {op} <hidden_size = {hidden}, direction = "bidirectional" {attributes}>
            (x, w, r, b {operands}) }}"""
    return model_of(text, 14, {"w": (2, gates, 3), "r": (2, gates, hidden), "b": (2, 2 * gates)})


@pytest.mark.parametrize("op", KERNELS)
def test_sequence_lengths_keep_the_kernel_and_the_session_api(op):
    model = recurrent(op, operands=", lens")
    net = assert_converts(model, {"T": 5, "lens": [5, 2, 0]}, {"T": 2, "N": 1, "lens": [1]})
    assert op_counts(net)[KERNELS[op][1]] == 2
    assert not check_model(model, Options()).needs_module_api


@pytest.mark.parametrize("op", KERNELS)
def test_sizes_may_shrink_to_one_element_and_to_nothing(op):
    runs = {"T": 3, "N": 2}, {"T": 1, "N": 1}, {"T": 0, "N": 2}, {"T": 2, "N": 0}, {"T": 2, "N": 1}
    why = "It crashes on an empty batch." if op != "RNN" else ""
    assert_converts(recurrent(op, hidden=1), *runs, onnxruntime_fails=why)


def test_an_input_without_features_leaves_the_bias_and_the_state():
    text = "g (float[2,3,F] x, float[1,4,F] w) => (y, h) { y, h = RNN <hidden_size = 4> (x, w, r, b) }"
    assert_converts(text, {"F": 2}, {"F": 0}, {"F": 3}, weights={"r": (1, 4, 4), "b": (1, 8)})


@pytest.mark.parametrize(("steps", "loops"), [("4", 0), ("T", 2)])
def test_what_the_kernel_lacks_is_unrolled_or_looped(steps, loops):
    counts = op_counts(assert_converts(recurrent("LSTM", ", clip = 0.5", steps)))
    assert (counts["LSTM"], counts["If"]) == (0, loops)


def test_activations_take_their_alphas_in_order():
    names = '["HardSigmoid", "LeakyRelu", "Sigmoid", "ThresholdedRelu"]'
    assert_converts(
        recurrent("GRU", f", activations = {names}, activation_alpha = [0.3, 0.2, 0.1], activation_beta = [0.4]")
    )


@pytest.mark.parametrize(
    ("attributes", "word"),
    [
        (', activations = ["Tanh", "Swish"]', "swish"),
        (', activations = ["Tanh"]', "2 entries"),
        (', activations = ["Tanh", "ScaledTanh"]', "needs an alpha"),
        (", clip = -1.0", "positive"),
    ],
)
def test_invalid_attributes_are_refused(attributes, word):
    assert_refused(recurrent("RNN", attributes), word)


def test_weights_of_the_wrong_shape_are_refused():
    text = "g (float[T,N,3] x) => (y) { y = GRU <hidden_size = 4> (x, w, r) }"
    assert_refused(text, "W has the shape", weights={"w": (1, 12, 5), "r": (1, 12, 4)})
