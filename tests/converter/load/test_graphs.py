"""The normal form: sorted, inlined and of opset 7 or later, with the meaning unchanged."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from onnx2mnn import limits
from onnx2mnn.converter.load import load
from tests.converter.load.models import assert_refused, function, noise, parse

XY = "g (float[2] x) => (float[2] y)"
CXY = "g (bool c, float[2] x) => (float[2] y)"
X = np.float32([-1, 2])


def branches(then, otherwise="e = Identity (x)"):
    return f"<then_branch = t () => (float[2] t) {{ {then} }}, else_branch = e () => (float[2] e) {{ {otherwise} }}>"


def run(model, **inputs):
    """The first output of the normalised model, which must pass onnx's own check."""
    whole = load(model).whole()
    onnx.checker.check_model(whole)
    assert not whole.functions
    return onnxruntime.InferenceSession(whole.SerializeToString()).run(None, inputs)[0]


def outputs(graph):
    return [node.output[0] for node in graph.node]


def test_sorting_moves_only_what_it_must():
    model = parse(XY + "{ a = Neg (x) y = Add (a, d) b = Neg (x) d = Neg (a) e = Neg (x) }")
    assert outputs(load(model).proto.graph) == ["a", "d", "y", "b", "e"]


def test_sorting_follows_what_subgraphs_capture():
    model = parse(CXY + f"{{ y = If (c) {branches('t = Neg (u) u = Abs (late)')} late = Add (x, x) }}")
    assert run(model, c=np.array(True), x=X).tolist() == [-2, -4]


def test_a_long_reversed_chain_needs_no_recursion():
    model = parse(XY + "{ y = Neg (v5000) v0 = Neg (x) }")
    model.graph.node.extend(helper.make_node("Neg", [f"v{i - 1}"], [f"v{i}"]) for i in range(5000, 0, -1))
    assert outputs(load(model).proto.graph) == [*(f"v{i}" for i in range(5001)), "y"]


def test_harmless_oddities_are_accepted():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}, float[9] gone> { y = Add (x, w) }")
    model.ir_version, model.opset_import[0].domain, model.graph.node[0].domain = 3, "ai.onnx", "ai.onnx"
    model.opset_import.add(domain="", version=9)
    proto = load(model).proto
    assert proto.graph.node[0].domain == ""
    assert [(entry.domain, entry.version) for entry in proto.opset_import] == [("", 17), ("local", 1)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (XY + "{ y = Add (x, ghost) }", "'ghost', which is undefined"),
        (XY + "{ a = Neg (x) }", "output 'y', which is undefined"),
        (XY + "{ y = Neg (x) y = Abs (x) }", "'y' is defined twice"),
        (XY + "{ x = Neg (y) y = Abs (x) }", "'x' is defined twice"),
        (XY + "<float[1] w = {1}, float[1] w = {2}> { y = Abs (x) }", "'w' is defined twice"),
        (XY + "{ y = Neg (y) }", "cycle"),
        (XY + "{ a = Neg (y) y = Neg (a) }", "cycle"),
        (XY + "{ y = Elu <alpha = 1.0, alpha = 2.0> (x) }", "given twice"),
        (XY + "{ y = Elu <alpha: float = @a> (x) }", "is not in one"),
        ("g (float[2] x) => () { y = Neg (x) }", "no outputs"),
        (CXY + f"{{ y = If (c) {branches('t = Neg (y)')} }}", "cycle"),
        (CXY + f"{{ y = If (c) {branches('t = Neg (e)')} }}", "'e', which is undefined"),
        (CXY + f"{{ a = Neg (x) y = If (c) {branches('t = Neg (a) a = Abs (x)')} }}", "'a' is defined twice"),
    ],
)
def test_faults_of_graphs(text, words):
    assert_refused(parse(text), words)


def test_nested_functions_with_references_and_defaults():
    model = parse(
        XY
        + "{ [outer] a = local.Twice <k = 0.5> (x) y = local.Twice (a) }"
        + function("Twice <k> (x) => (y) { [first] a = local.Leaky <slope: float = @k> (x) y = local.Leaky (a) }")
        + function("Leaky <slope: float = 0.25> (x) => (y) { [act] y = LeakyRelu <alpha: float = @slope> (x) }")
    )
    assert run(model, x=X).tolist() == [-0.5 * 0.25**3, 2]
    assert load(model).proto.graph.node[0].name == "outer/first/act"


def test_overloads():
    model = parse(
        XY
        + "{ a = local.F:neg (x) y = local.F (a) }"
        + function("F (x) => (y) { y = Neg (x) }", header='overload: "neg",')
        + function("F (x) => (y) { y = Relu (x) }")
    )
    assert run(model, x=X).tolist() == [1, 0]


def test_subgraphs_in_bodies_do_not_capture_the_callers_names():
    model = parse(
        CXY
        + f"{{ u = Neg (x) y = If (c) {branches('t = local.F (c, u)')} }}"
        + function(f"F (c, x) => (y) {{ y = If (c) {branches('u = Abs (x) t = Add (u, x)')} }}")
    )
    assert run(model, c=np.array(True), x=X).tolist() == [2, 0]


def test_a_graph_passed_as_an_attribute_keeps_the_callers_names():
    model = parse(
        CXY
        + "{ a = Neg (x) y = local.F <body = b () => (float[2] t) { t = Relu (x) }> (c, a) }"
        + function("F <body> (c, x) => (y) { y = If (c) <then_branch: graph = @body, else_branch: graph = @body> }")
    )
    assert run(model, c=np.array(True), x=X).tolist() == [0, 2]


def test_omitted_inputs_and_outputs_that_are_inputs():
    model = parse(
        XY
        + "{ a, b = local.F (x) y = Add (a, b) }"
        + function("F (x, low) => (y, x, unused) { y = Clip (x, low) unused = Neg (x) }")
    )
    assert run(model, x=X).tolist() == [-2, 4]


def test_a_body_may_import_another_opset_only_if_it_means_the_same():
    assert run(parse(XY + "{ y = local.F (x) }" + function("F (x) => (y) { y = Neg (x) }", 13)), x=X).tolist() == [
        1,
        -2,
    ]
    assert_refused(parse(XY + "{ y = local.F (x) }" + function("F (x) => (y) { y = Softmax (x) }", 11)), "opset 11")


def tower(height, calls):
    """Each function calls the one below it `calls` times."""
    text = XY + f"{{ y = local.F{height} (x) }}" + function("F0 (x) => (y) { y = Neg (x) }")
    for level in range(height):
        body = " ".join(f"v{i + 1} = local.F{level} (v{i})" for i in range(calls))
        text += function(f"F{level + 1} (v0) => (v{calls}) {{ {body} }}")
    return text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (XY + "{ y = local.F (x) }" + function("F (x) => (y) { y = local.F (x) }"), "recursive"),
        (XY + "{ y = local.F (x) }" + function("F (a) => (y) { y = Neg (x) }"), "'x', which is undefined"),
        (XY + "{ y = local.F (x, x) }" + function("F (x) => (y) { y = Neg (x) }"), "more inputs"),
        (tower(limits.MAX_NESTING, 1), "nested more than"),
        (tower(12, 10), "once its functions are inlined"),
    ],
    ids=lambda value: value[-20:],
)
def test_faults_of_functions(text, words):
    assert_refused(parse(text), words)


def test_functions_may_nest_up_to_the_limit():
    assert outputs(load(parse(tower(limits.MAX_NESTING - 1, 1))).proto.graph) == ["y"]


def old(node, opset=6):
    return parse(f"g (float[N,3,3,3] x, float[3] b) => (float[N,3,A,B] y) {{ {node} }}", opset, ir_version=3)


@pytest.mark.parametrize("opset", [1, 6])
@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("y = Add <broadcast = 1, axis = 1> (x, b)", lambda x, b: x + b[:, None, None]),
        ("a = Relu (x) y = Mul <broadcast = 1, axis = 2> (a, b)", lambda x, b: np.maximum(x, 0) * b[:, None]),
        ("y = Sub <broadcast = 1> (x, b)", lambda x, b: x - b),
        ("y = PRelu (x, b)", lambda x, b: np.where(x > 0, x, x * b[:, None, None])),
        ("y = Dropout <is_test = 1> (x)", lambda x, b: x),
        ("y = Upsample <height_scale = 2.0, width_scale = 1.0> (x)", lambda x, b: x.repeat(2, 2)),
    ],
)
def test_old_opsets_keep_their_meaning(opset, node, expected):
    x, b = noise(3, 3, 3, 3), noise(3, seed=1)
    assert load(old(node, opset)).proto.opset_import[0].version == 7
    np.testing.assert_allclose(run(old(node, opset), x=x, b=b), expected(x, b), rtol=1e-6)


def test_an_unknown_operator_of_an_old_model_is_left_for_a_rule_or_a_provider():
    proto = load(old("y = Frobnicate (x)", 3)).proto
    assert [(node.domain, node.op_type) for node in proto.graph.node] == [("", "Frobnicate")]
    assert "onnx2mnn.hidden" not in str(proto)


def test_an_old_model_keeps_its_large_weights():
    model = parse("g (float[2,90] x) => (float[90,2] y) { a = Add (x, w) y = Reshape <shape = [90, 2]> (a) }", 4)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 20
    model.graph.node[1].attribute[0].ints[1] = model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 20
    weight = noise(20, 90)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    assert np.array_equal(run(model, x=weight), 2 * weight.reshape(90, 20))


@pytest.mark.parametrize(
    ("node", "opset", "words"),
    [
        ("y = Dropout <is_test = 0> (x)", 6, "training mode"),
        ("y = Add <broadcast = 1, axis = 4> (x, b)", 6, "cannot broadcast"),
        ("a = local.Unknown (x) y = Add <broadcast = 1, axis = 1> (a, b)", 6, "ranks of its inputs are unknown"),
        ("y = Add (x)", 3, "lacks an input"),
        ("y = Reshape (x)", 3, "opset 3, and onnx could not raise it"),
    ],
)
def test_faults_of_old_opsets(node, opset, words):
    assert_refused(old(node, opset), words)
