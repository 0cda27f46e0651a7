"""What survives a conversion, and how refusals are reported."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import onnx2mnn
from onnx2mnn.converter.convert import check_model
from onnx2mnn.schema.metadata import Port, metadata_of, properties_of
from onnx2mnn.transforms.frontend.registry import Registry, rule
from onnx2mnn.transforms.options import Options
from tests.support import assert_converts, assert_refused, model_of


def test_names_order_and_dynamic_dimensions_survive():
    text = "g (int64[N,2] z, float[3] a) => (y, a, twin, b) { t = Neg(a) [act] y = Sin(t) twin = Identity(y) "
    net = assert_converts(text + "b = Cast<to=9>(z) }")
    inputs = [(net.tensors[op.outputs[0]], op.main.dims) for op in net.ops if op.type == "Input"]
    assert inputs == [("z", [-1, 2]), ("a", [3])]
    assert net.output_names == ["y", "a", "twin", "b"]
    assert {net.tensors[op.outputs[0]]: op.name for op in net.ops if op.type == "UnaryOp"} == {
        "t": "Neg(t)",
        "y": "act",
    }
    metadata = metadata_of(net)
    assert metadata.inputs[0] == Port("z", TensorProto.INT64, ["N", 2])
    assert metadata.outputs[3] == Port("b", TensorProto.BOOL, [None, 2])


def test_the_models_own_metadata_survives():
    model = model_of("g (float[2] x) => (y) { y = Neg(x) }")
    helper.set_model_props(model, {"character": "a\nß\n字"})
    assert properties_of(assert_converts(model))["character"] == "a\nß\n字"


def test_dimensions_with_one_name_are_not_taken_to_be_equal():
    text = "g (float[N] a, float[N] b) => (y) { s = Shape(b) y = Expand(a, s) }"
    assert_converts(text, {"a": [1.0], "b": [1.0, 2.0, 3.0]})


def test_all_problems_come_at_once_grouped_by_cause():
    body = "[one] a = com.microsoft.Warp(x) [two] b = com.microsoft.Warp(a) c = Relu(b) [text] y = Cast<to=8>(x)"
    with pytest.raises(onnx2mnn.RefusedError) as refused:
        onnx2mnn.convert(model_of(f"g (float[2] x) => (c, y) {{ {body} }}"), "unwritten.mnn")
    assert [(p.node, p.reason) for p in refused.value.problems] == [
        ("one", "unknown-operator"),
        ("two", "unknown-operator"),
        ("text", "input-type"),
    ]
    assert "2 problems keep" in str(refused.value)
    assert "com.microsoft::Warp (opset 1), 2 nodes, first one: no transform" in str(refused.value)


@pytest.mark.parametrize(
    ("text", "opset", "reason"),
    [
        ("g (float[2] x) => (y) { y = Relu<colour=1>(x) }", 21, "attribute"),
        ("g (float[2] x) => (y) { y = Relu(x, x) }", 21, "attribute"),
        ("g (float[2] x) => (y, z) { y, z = Relu(x) }", 21, "attribute"),
        ("g (float[2] x) => (y) { y = Gelu(x) }", 13, "opset"),
        ("g (float[2] x) => (y) { y = Relu(x) }", 99, "opset"),
        ("g (string[2] x) => (y) { y = Identity(x) }", 21, "input-type"),
        ("g (seq(float[2]) x) => (y) { y = SequenceLength(x) }", 21, "input-type"),
        ("g (bool[2] x) => (y) { y = Sqrt(x) }", 21, "input-type"),
        ("g (float[2] x, float[3] z) => (y) { y = Add(x, z) }", 21, "invalid"),
        ("g (float[2] x, int64[2] z) => (y) { y = Add(x, z) }", 21, "invalid"),
        ("g (float[2] x) => (y) { y = Concat(x, x) }", 21, "invalid"),
        ("g (float[1,1,1,1,1,1,1,1,1,1] x) => (y) { y = Relu(x) }", 21, "limit"),
        ("g () => (y) <int64[2] s = {100000, 100000}> { y = ConstantOfShape(s) }", 21, "limit"),
        ("g (float[] x) => (y) { y = ReduceMean<axes=[1099511627776]>(x) }", 13, "invalid"),
        ("g (float[2] x) => (y) <int64[2] a = {0, 0}> { y = CumSum(x, a) }", 21, "invalid"),
        ("g () => (y) { y = RandomNormal<shape=[4611686018427387904, 4]>() }", 21, "limit"),
        ("g (float[] x) => (y) { y = Transpose(x) }", 21, "shape"),
    ],
)
def test_reasons(text, opset, reason):
    assert [problem.reason for problem in assert_refused(text, opset=opset)] == [reason]


def test_a_node_that_no_output_needs_is_not_converted():
    assert onnx2mnn.check(model_of("g (float[2] x) => (y) { a = com.microsoft.Warp(x) y = Neg(x) }")).ok


def test_outputs_picks_intermediate_values():
    model = model_of("g (float[2] x) => (y) { a = Neg(x) y = com.microsoft.Warp(a) }")
    assert onnx2mnn.check(model, outputs=["a"]).ok
    with pytest.raises(onnx2mnn.UsageError, match="no value named 'aa'; did you mean 'a'"):
        onnx2mnn.check(model, outputs=["aa"])


def test_a_fixed_input_shape_folds_what_follows():
    text = "g (float[N,2] x) => (y) { s = Shape(x) z = ConstantOfShape(s) y = Concat<axis=0>(x, z) }"
    net = assert_converts(text, {"N": 4}, input_shapes={"x": [4, 2]})
    assert [op.type for op in net.ops] == ["Input", "Const", "Concat"]
    with pytest.raises(onnx2mnn.UsageError, match="does not fit"):
        onnx2mnn.check(model_of(text), input_shapes={"x": [4, 2, 1]})


def test_a_bug_in_a_rule_names_the_node():
    @rule("Relu")
    def broken(b, x):
        return np.zeros(2)[5]

    with pytest.raises(onnx2mnn.InternalError, match=r"IndexError while converting node act \(Relu\)"):
        check_model(model_of("g (float[2] x) => (y) { [act] y = Relu(x) }"), Options(), Registry(broken.rules))
