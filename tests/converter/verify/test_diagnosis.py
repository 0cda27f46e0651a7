import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.schema.enums import UnaryKind
from tests.converter.verify.models import BUNDLED, REAL, alter_weight, as_foreign, converted, op_named, rewrite, stack
from tests.harness.folders import record
from tests.support import model_of


@pytest.mark.parametrize(("engines", "layer"), [(REAL, 7), (BUNDLED, 0), (BUNDLED, 7), (BUNDLED, 11)])
def test_an_altered_weight_is_traced_to_its_layer(tmp_path, engines, layer):
    model, file = converted(tmp_path, *stack())
    assert onnx2mnn.verify(model, file, **BUNDLED).ok
    alter_weight(file, f"layer{layer}")
    report = onnx2mnn.verify(model, file, **engines)
    found = report.first_divergence
    assert (report.exit_status, found.kind, found.node, found.operator) == (1, "node", f"layer{layer}", "Conv")
    assert found.attributes == {"pads": [1, 1, 1, 1]}
    assert "Convolution" in found.mnn_ops
    assert found.error_before < 1e-5 < 1e-2 < found.error_after


def test_of_two_faulty_layers_the_first_is_named_even_if_the_second_is_worse(tmp_path):
    model, file = converted(tmp_path, *stack())
    alter_weight(file, "layer2", 0.1)
    alter_weight(file, "layer9", 50)
    assert onnx2mnn.verify(model, file, **BUNDLED).first_divergence.node == "layer2"


def test_the_reproducer_is_a_small_valid_model_with_its_data(tmp_path):
    model, file = converted(tmp_path, *stack())
    alter_weight(file, "layer7")
    onnx2mnn.verify(model, file, reduce=tmp_path / "bug", **BUNDLED)
    part = onnx.load(tmp_path / "bug/model.onnx")
    onnx.checker.check_model(part, full_check=True)
    assert [node.name for node in part.graph.node] == ["layer7", "relu7"]
    small = onnx2mnn.convert(part, tmp_path / "bug.mnn").path
    assert [check.status for check in onnx2mnn.verify(part, small, inputs=tmp_path / "bug", **BUNDLED).checks] == [
        "pass"
    ] * 2
    with pytest.raises(onnx2mnn.UsageError, match="would overwrite"):
        onnx2mnn.verify(model, file, reduce=tmp_path, **BUNDLED)


CHAIN = """g (float[4,8] x) => (float[4,8] y) {
    [n0] a = Sin (x) [n1] b = Exp (a) [n2] c = Cos (b) [n3] d = Atan (c) [n4] y = Sinh (d)
}"""


def test_where_names_are_lost_the_shortest_span_is_named_and_searched(tmp_path):
    model, file = converted(tmp_path, CHAIN)

    def change(net):
        op_named(net, "n2", "UnaryOp").main.kind = UnaryKind.SIN
        as_foreign(net, rename=("b", "c"))

    rewrite(file, change)
    found = onnx2mnn.verify(model, file, **BUNDLED).first_divergence
    assert (found.kind, found.span, found.value, found.node) == ("span", ("n1", "n2", "n3"), "d", "n2")


def test_a_name_that_was_moved_to_another_tensor_is_not_blamed(tmp_path):
    model, file = converted(tmp_path, CHAIN)

    def change(net):
        op_named(net, "n4", "UnaryOp").main.kind = UnaryKind.TANH
        as_foreign(net, rename=("a",))
        net.tensors[net.tensors.index("b")] = "a"

    rewrite(file, change)
    assert onnx2mnn.verify(model, file, **BUNDLED).first_divergence.node == "n4"


def test_a_node_that_the_file_leaves_out_is_named(tmp_path):
    _, file = converted(tmp_path, CHAIN.replace("Exp", "Identity"))
    found = onnx2mnn.verify(model_of(CHAIN), file, **BUNDLED).first_divergence
    assert (found.kind, found.node) == ("node", "n1")
    assert "without this node" in found.explanation


def test_a_node_that_is_left_out_before_a_subgraph_is_named(tmp_path):
    text = """g (float[4] x, bool c) => (y) {
        [before] s = Sin (x)
        y = If <then_branch = t () => (a) { h = Exp (s) a = Neg (h) }, else_branch = e () => (b) { b = Cos (s) }> (c)
    }"""
    _, file = converted(tmp_path, text.replace("Sin", "Identity"))
    assert onnx2mnn.verify(model_of(text), file, **BUNDLED).first_divergence.node == "before"


def with_other_constant(tmp_path, text, ours, theirs, inputs):
    """Verify against a file whose constant `k` is off by a rounding error."""
    _, file = converted(tmp_path, text, {"k": np.array(theirs, np.float32)})
    model = model_of(text, weights={"k": np.array(ours, np.float32)})
    return onnx2mnn.verify(model, file, inputs={"x": np.float32(inputs)}, strict=True, **BUNDLED).first_divergence


@pytest.mark.parametrize(("output", "step"), [("int64[1]", "ArgMax (s)"), ("float[2]", "Round (s)")])
def test_a_near_tie_is_no_fault(tmp_path, output, step):
    text = f"g (float[2] x) => ({output} y) {{ s = Add (x, k) [step] y = {step} }}"
    found = with_other_constant(tmp_path, text, [0.25, 0.2499998], [0.25, 0.2500002], [0.25, 0.25])
    assert (found.kind, found.node, found.own_error) == ("near-tie", "step", 0)


def test_a_value_that_is_quantised_to_the_next_level_is_a_near_tie(tmp_path):
    text = """g (float[2] x) => (float[2] y) {
        s = Constant <value = float {1}> () a = Add (x, k) [step] q = QuantizeLinear (a, s) y = DequantizeLinear (q, s)
    }"""
    found = with_other_constant(tmp_path, text, [200, 0.2499998], [200, 0.2500002], [0, 0.25])
    assert (found.kind, found.node) == ("near-tie", "step")


def test_rounding_that_builds_up_is_no_fault(tmp_path):
    body = " ".join(f"x{i + 1} = Mul (x{i}, x{i})" for i in range(12))
    text = f"g (float[2] x) => (float[2] x12) {{ x0 = Add (x, k) {body} }}"
    found = with_other_constant(tmp_path, text, [0.5, 0.5], [0.500001, 0.500001], [0.5, 0.5])
    assert found.kind == "drift"
    assert found.own_error < 1e-6 < 1e-3 < found.error_after


def test_half_precision_names_the_node_that_overflows(tmp_path):
    text = "g (float[8] x) => (float[8] y) { [grow] a = Mul (x, k) [square] b = Mul (a, a) [root] y = Sqrt (b) }"
    files = converted(tmp_path, text, {"k": np.float32(1000)})
    assert onnx2mnn.verify(*files, **BUNDLED).ok
    report = onnx2mnn.verify(*files, precision="fp16", onnx_engine="reference")
    assert (report.exit_status, report.first_divergence.kind, report.first_divergence.node) == (1, "overflow", "square")
    assert [loss.node for loss in report.losses if loss.overflowed] == ["square"]


def test_a_mask_constant_is_clamped_in_half_precision(tmp_path):
    text = "g (float[3] x, float[3] hide) => (float[3] y) { m = Mul (hide, k) s = Add (x, m) y = Softmax (s) }"
    files = converted(tmp_path, text, {"k": np.finfo(np.float32).min})
    inputs = {"x": np.float32([1, 2, 3]), "hide": np.float32([0, 0, 1])}
    assert onnx2mnn.verify(*files, inputs=inputs, precision="fp16", onnx_engine="reference").ok


def test_a_tame_model_passes_in_half_precision_and_lists_its_losses(tmp_path):
    report = onnx2mnn.verify(*converted(tmp_path, *stack(4)), precision="fp16", onnx_engine="reference")
    assert report.ok
    assert 1e-5 < max(loss.error for loss in report.losses) < 1e-3


def test_all_nodes_of_a_sound_model(tmp_path):
    report = onnx2mnn.verify(*converted(tmp_path, CHAIN), all_nodes=True, **BUNDLED)
    assert (report.ok, report.first_divergence) == (True, None)
    assert [row.value for row in report.nodes] == list("abcdy")


def test_all_nodes_warns_of_a_fault_that_the_outputs_hide(tmp_path):
    text = "g (float[2] x) => (float[2] y) { [shift] a = Add (x, k) y = Tanh (a) }"
    _, file = converted(tmp_path, text, {"k": np.float32(30)})
    report = onnx2mnn.verify(model_of(text, weights={"k": np.float32(20)}), file, all_nodes=True, rtol=0.5, runs=1)
    assert all(check.status == "pass" for check in report.checks)
    assert any(warning.startswith("shift is off by") for warning in report.warnings)


def test_a_weight_that_the_outputs_hide_is_found_in_the_file(tmp_path):
    text = "g (float[1,2,3,3] x) => (y) { [dead] a = Conv (x, w, b) y = Relu (a) }"
    model, file = converted(tmp_path, text, {"w": (3, 2, 1, 1), "b": np.float32([0, 0, -9999])})
    assert onnx2mnn.verify(model, file, **BUNDLED).ok
    alter_weight(file, "dead")
    report = onnx2mnn.verify(model, file, **BUNDLED)
    assert (report.exit_status, report.first_divergence.kind, report.first_divergence.node) == (1, "weights", "dead")


def test_a_confident_softmax_does_not_hide_a_fault(tmp_path):
    text = "g (float[2] x) => (float[2] y) { [shift] a = Add (x, k) y = Softmax (a) }"
    model, file = converted(tmp_path, text, {"k": np.float32([30, 0])})
    other = model_of(text, weights={"k": np.float32([29, 0])})
    assert onnx2mnn.verify(model, file, **REAL).ok
    assert onnx2mnn.verify(other, file, **BUNDLED).first_divergence.node == "shift"
    assert not onnx2mnn.verify(other, file, atol=1e-4, **BUNDLED).ok  # stricter than the default
    assert onnx2mnn.verify(other, file, rtol=0.1, input_ranges={"x": (-1, 1)}, **BUNDLED).ok


@pytest.mark.parametrize("engines", [REAL, BUNDLED])
@pytest.mark.parametrize(("kind", "shape"), [("MatMul", (8, 8)), ("Conv", (8, 8, 1))])
def test_layers_that_run_in_another_shape_are_told_apart(tmp_path, engines, kind, shape):
    body = " ".join(f"[layer{i}] a{i} = {kind} (x{i}, w{i}) x{i + 1} = Tanh (a{i})" for i in range(5))
    weights = {f"w{i}": shape for i in range(5)}
    model, file = converted(tmp_path, f"g (float[2,8,8] x0) => (x5) {{ {body} }}", weights)
    alter_weight(file, "layer3")
    found = onnx2mnn.verify(model, file, **engines).first_divergence
    assert (found.kind, found.span) == ("node", ("layer3",))


@pytest.mark.parametrize(("constant", "ok"), [(0.500001, True), (0.6, False)])
def test_stored_outputs_decide_only_where_rounding_alone_parts_the_two_sides(tmp_path, constant, ok):
    body = " ".join(f"x{i + 1} = Mul (x{i}, x{i})" for i in range(12))
    text = f"g (float[2] x) => (float[2] x12) {{ x0 = Add (x, k) {body} }}"
    _, file = converted(tmp_path, text, {"k": np.float32([0.5, 0.5])})
    record(tmp_path, [{"x": np.float32([0.5, 0.5])}])
    other = model_of(text, weights={"k": np.float32([constant] * 2)})
    report = onnx2mnn.verify(other, file, inputs=tmp_path / "test_data_set_0", **BUNDLED)
    assert report.ok == ok
    assert any("rounding alone" in warning for warning in report.warnings) == ok
