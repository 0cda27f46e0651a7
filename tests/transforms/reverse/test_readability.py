import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from tests.support import model_of
from tests.transforms.reverse.support import operators, round_trip

BLOCK = """g (float[n,t,32] z) => (float[n,t,32] y) {
    x = MatMul(z, w0) norm = LayerNormalization(x, gamma, beta) up = MatMul(norm, w1) wide = Add(up, c1)
    gated = Gelu(wide) down = MatMul(gated, w2) y = Add(down, x)
}"""
WEIGHTS = {"w0": (32, 32), "gamma": (32,), "beta": (32,), "w1": (32, 64), "c1": (64,), "w2": (64, 32)}
SIZES = {"n": 1, "t": 4}, {"n": 2, "t": 3}


def test_a_transformer_block_reads_as_it_did(tmp_path):
    back = round_trip(tmp_path, BLOCK, *SIZES, weights=WEIGHTS)
    assert operators(back) == {"LayerNormalization": 1, "MatMul": 3, "Add": 2, "Gelu": 1}
    assert {"norm", "y"} <= {name for node in back.graph.node for name in node.output}


def test_before_opset_20_gelu_is_written_with_erf(tmp_path):
    found = operators(round_trip(tmp_path, BLOCK, *SIZES, weights=WEIGHTS, back_at=14))
    assert found["Erf"] == 1 and not found["Tanh"]


def test_another_function_of_tanh_is_not_taken_for_gelu(tmp_path):
    text = "g (float[9] x) => (float[9] y) { t = Tanh(x) h = Mul(t, half) gate = Add(h, half) y = Mul(x, gate) }"
    assert not operators(round_trip(tmp_path, text, weights={"half": np.float32(0.5)}))["Gelu"]


def test_the_peers_dense_layers_are_products_again(tmp_path):
    text = "g (float[n,t,32] x) => (float[n,t,32] y) { up = MatMul(x, w1) r = Tanh(up) y = MatMul(r, w2) }"
    back = round_trip(tmp_path, text, *SIZES, weights={"w1": (32, 64), "w2": (64, 32)}, by_peer=True)
    assert operators(back) == {"MatMul": 2, "Tanh": 1}


@pytest.mark.parametrize("by_peer", [False, True])
def test_one_dimensional_convolutions_have_no_extra_axis(by_peer, tmp_path):
    text = """g (float[n,4,t] x) => (float[n,4,u] y) {
        a = Conv <pads = [1, 1]> (x, w) r = LeakyRelu(a) y = ConvTranspose <strides = [2]> (r, w)
    }"""
    back = round_trip(tmp_path, text, {"t": 5}, weights={"w": (4, 4, 3)}, by_peer=by_peer)
    assert operators(back) == {"Conv": 1, "LeakyRelu": 1, "ConvTranspose": 1}


def test_shapes_and_masks_need_no_casts(tmp_path):
    text = """g (float[n,t] x, int64[k] at) => (float[m] y) {
        s = Shape(x) count = ReduceProd(s) flat = Reshape(x, count) picked = Gather(flat, at)
        low = Less(picked, zero) high = Not(low) y = Where(high, picked, zero)
    }"""
    back = round_trip(tmp_path, text, {"at": [-1, 2]}, weights={"zero": np.float32(0)})
    assert not [node for node in back.graph.node if node.op_type == "Cast" and not node.name.startswith("(checks")]


def test_indices_are_wrapped_only_if_the_model_did_that(tmp_path):
    text = """g (float[5] x, int64[3] i) => (float[3] y, float[3] z) {
        j = Neg(i) y = Gather(x, j) k = Mod(i, five) z = Gather(x, k)
    }"""
    assert operators(round_trip(tmp_path, text, {"i": [5, 1, -2]}, weights={"five": np.int64(5)}))["Mod"] == 1


def test_padding_that_wraps_keeps_its_remainder(tmp_path):
    text = 'g (float[n] x, int64[2] pads) => (float[m] y) { y = Pad <mode = "wrap"> (x, pads) }'
    round_trip(tmp_path, text, {"n": 4, "pads": [1, 3]})


def test_ports_and_properties_come_back(tmp_path):
    model = model_of("""g (int64[batch,3] ids, bool[batch,3] on, float16[2] h, uint8[4] raw)
        => (int64[batch,3] y, bool[batch,3] off, double[2] d, uint8[4] same) {
        y = Neg(ids) off = Not(on) d = Cast <to = 11> (h) same = Identity(raw)
    }""")
    model.metadata_props.add(key="labels", value="cat, dog")
    back = round_trip(tmp_path, model)
    assert list(back.graph.input) == list(model.graph.input)
    assert list(back.graph.output) == list(model.graph.output)
    assert list(back.metadata_props) == list(model.metadata_props)


@pytest.mark.parametrize(("kind", "opset"), [("bfloat16", 21), ("float8e5m2", 21), ("int4", 21), ("float4e2m1", 23)])
def test_narrow_types_come_back(kind, opset, tmp_path):
    model = model_of(f"g ({kind}[2,2] x) => ({kind}[2,2] y) {{ y = Transpose(x) }}", 23)
    converted = onnx2mnn.convert(model, tmp_path / "model.mnn").path
    done = onnx2mnn.to_onnx(converted)
    back = onnx.load(done.path)
    onnx.checker.check_model(back, full_check=True)
    assert done.opset == opset and [*back.graph.input, *back.graph.output] == [*model.graph.input, *model.graph.output]
    x = np.array([[1, -2], [3, 4]]).astype(
        onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper()))
    )
    np.testing.assert_array_equal(OnnxExecutor(back).run({"x": x})["y"].astype(float), x.T.astype(float))
