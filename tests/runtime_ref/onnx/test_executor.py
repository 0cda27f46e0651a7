import subprocess
import sys
import weakref

import numpy as np
import pytest
from onnx import defs, helper, numpy_helper

from onnx2mnn import limits
from onnx2mnn.errors import BadFileError, CannotVerifyError
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from onnx2mnn.runtime_ref.onnx.library import TRUSTED
from onnx2mnn.runtime_ref.onnx.registry import find_kernel
from tests.runtime_ref.onnx.text_models import parse, run

X = np.float32([1, -2])
CHAIN = """g (float[2] x) => (float[2] y) <float[2] v = {1, 2}, float[2] w = {3, 4}> {
    a = Add (x, v) b = Neg (a) y = Mul (b, w) }"""


def test_every_operator_version_has_exactly_one_source():
    for name in {schema.name for schema in defs.get_all_schemas() if not schema.domain}:
        for opset in range(7, limits.NEWEST_OPSET + 1):
            if defs.has(name, opset):
                assert (find_kernel("", name, opset) is not None) != (name in TRUSTED), (name, opset)


def test_common_operators_do_not_import_the_library():
    script = f"""
import sys, numpy, onnx.parser
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
OnnxExecutor(onnx.parser.parse_model('''<opset_import: ["": 18]> {CHAIN}''')).run({{"x": numpy.ones(2, "f4")}})
assert not {{"onnx.reference", "onnxruntime"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_weights_are_read_when_needed_and_values_freed_after_their_last_use():
    made, alive = {}, []

    def read(tensor):
        array = numpy_helper.to_array(tensor)
        made[tensor.name] = weakref.ref(array)
        return array

    def observe(node, inputs, outputs):
        made[node.output[0]] = weakref.ref(outputs[0])
        alive.append({name for name, reference in made.items() if reference() is not None})

    OnnxExecutor(parse(CHAIN), read=read).run({"x": X}, observe=observe)
    assert alive == [{"v", "a"}, {"a", "b"}, {"b", "w", "y"}]


def test_a_loop_does_not_read_its_weights_at_each_iteration():
    model = parse("""g (float x) => (float y) <int64 n = {50}, float w = {2}> {
        y = Loop (n, "", x) <body = b (int64 i, bool c, float s) => (bool c, float t) { t = Add (s, w) }> }""")
    names = []
    executor = OnnxExecutor(model, read=lambda tensor: names.append(tensor.name) or numpy_helper.to_array(tensor))
    assert executor.run({"x": np.float32(1)}) == {"y": 101}
    assert names.count("w") <= 2


def test_a_feed_overrides_an_initializer():
    text = "g (float[2] x, float[2] w = {3, 4}) => (float[2] y) { y = Add (x, w) }"
    assert run(text, x=X)[0].tolist() == [4, 2]
    assert run(text, x=X, w=X)[0].tolist() == [2, -4]


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializers_and_constants(indices):
    parts = numpy_helper.from_array(X, "w"), numpy_helper.from_array(np.int64(indices))
    model = parse("g () => (float[2,2] w, float[2,2] c) {}")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    model.graph.node.append(helper.make_node("Constant", [], ["c"], sparse_value=model.graph.sparse_initializer[0]))
    assert [y.tolist() for y in OnnxExecutor(model).run({}).values()] == [[[0, 1], [-2, 0]]] * 2


def test_the_default_domain_has_two_names():
    model = parse(CHAIN)
    for owner in (model.opset_import[0], *model.graph.node):
        owner.domain = "ai.onnx"
    assert OnnxExecutor(model).run({"x": X})["y"].tolist() == [-6, 0]


def test_an_observer_can_replace_outputs():
    outputs = OnnxExecutor(parse(CHAIN)).run({"x": X}, observe=lambda node, *_: [X] if node.op_type == "Neg" else None)
    assert outputs["y"].tolist() == [3, -8]


def test_one_node_runs_alone():
    model = parse("""g (bool c, float[2] x) => (float[2] y) <float w = {3}> {
        y = If (c) <then_branch = p () => (float[2] u) { u = Mul (x, w) }, else_branch = q () => (float[2] x) {}> }""")
    (y,) = OnnxExecutor(model).run_node(model.graph.node[0], [np.array(True)], captures={"x": X})
    assert y.tolist() == [3, -6]


def test_kernels_add_and_replace_operators():
    def warp(x, absent, again, *, mode, sizes, table, draw):
        assert (absent, mode, sizes) == (None, "fast", [1, 2])
        return x + again + table, draw("uniform", (2,), 5, 6)

    model = parse("""g (float[2] x) => (float[2] y, float[2] noise) {
        a, noise = local.Warp <mode = "fast", sizes = [1, 2], table = float[2] {10, 20}> (x, "", x)
        y = Neg (a) }""")
    outputs = OnnxExecutor(model, kernels={("local", "Warp"): warp, ("", "Neg"): np.square}).run({"x": X})
    assert outputs["y"].tolist() == [144, 256]
    assert np.floor(outputs["noise"]).tolist() == [5, 5]


def test_a_long_chain_needs_no_recursion():
    nodes = " ".join(f"v{i + 1} = Neg (v{i})" for i in range(5000))
    assert run(f"g (float[2] v0) => (float[2] v5000) {{ {nodes} }}", v0=X)[0].tolist() == X.tolist()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = local.Warp (x)", r"local::Warp node Warp\(y\): .* lacks"),
        ("[bad] y = Concat <axis = 3> (x, x)", "Concat node bad: "),
        ("y = Relu <surprise = 1> (x)", "surprise"),
        ("y = Add (x, big)", "different types"),
        ("y = Neg (missing)", r"Neg\(y\): no value .* missing"),
        ("y = ConstantOfShape (big)", "past the limit"),
        ("y = Expand (x, big)", "past the limit"),
        ("m = Expand (x, two) y = Tile (m, big)", "past the limit"),
        ("y = Pad (x, big)", "past the limit"),
        ("y = Resize (x, , , huge)", "past the limit"),
        ("y = Range (one, far, one)", "past the limit"),
        ("y = OneHot (one, far, x)", "past the limit"),
        ("y = HannWindow (far)", "past the limit"),
        ("y = RandomNormal <shape = [100000, 100000]> ()", "past the limit"),
        ('y = Loop (far, "", x) <body = b (int64 i, bool c, float s) => (bool c, float s) {}>', "not ended after 9"),
    ],
)
def test_what_cannot_run_names_its_node(nodes, message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOOP_ITERATIONS", 9)
    constants = "int64[2] big = {4000000000, 2}, int64[2] two = {2, 2}, int64[1] huge = {4000000000}"
    with pytest.raises(CannotVerifyError, match=message):
        run(
            f"g (float[2] x) => (float y) <{constants}, int64 one = {{1}}, int64 far = {{4000000000}}> {{ {nodes} }}",
            x=X,
        )


def test_an_opset_that_nobody_has_read_is_not_guessed():
    with pytest.raises(CannotVerifyError, match="lacks this operator at opset"):
        run(CHAIN, limits.NEWEST_OPSET + 1, x=X)


def test_a_recursive_function_is_an_error():
    with pytest.raises(CannotVerifyError, match="nested more than"):
        run('g (float x) => (float y) { y = local.F (x) } <domain: "local"> F (a) => (b) { b = local.F (a) }', x=X)


def test_the_readers_own_errors_pass_through():
    def read(tensor):
        raise BadFileError("cut short")

    with pytest.raises(BadFileError, match="cut short"):
        OnnxExecutor(parse(CHAIN), read=read).run({"x": X})
