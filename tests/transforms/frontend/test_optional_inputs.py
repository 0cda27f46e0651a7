"""An input that has a default value may be fed or left out. A weight that is merely listed stays a constant."""

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.inspection.description import inspect
from onnx2mnn.converter.samples.given import Sample, write_data_set
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.schema.file import read_model
from tests.converter.verify.models import BUNDLED, REAL, converted
from tests.harness.calls import run_feeding
from tests.harness.runtime import run_on_runtime
from tests.harness.session import run_on_session
from tests.support import assert_converts, assert_runs_close, convert_text, model_of, op_counts, run_onnxruntime

X = {"x": np.arange(6, dtype=np.float32).reshape(2, 3)}
SCALED, ONE = "g (float[2,3] x, float k) => (float[2,3] y) { y = Mul(x, k) }", {"k": np.float32(1)}
CASES = {
    "a factor of 1": (SCALED, np.float32(1), 3),
    "a threshold": ("g (float[2,3] x, float k) => (y) { y = Greater(x, k) }", np.float32(0.5), 3.5),
    "a chain of constants": ("g (float[2,3] x, float k) => (y) { e = Exp(k) y = Div(x, e) }", np.float32(0), 2),
    "a longer vector": ("g (float[2,3] x, float[K] k) => (y) { y = Add(x, k) }", np.float32([0]), [1, 2, 3]),
    "an index": ("g (float[2,3] x, int64 k) => (y) { y = Gather<axis=1>(x, k) }", np.int64(0), -1),
    "a count": ("g (float[2,3] x, int64[1] k) => (y) { y, at = TopK(x, k) }", np.int64([1]), [2]),
    "a shape": ("g (float[2,3] x, int64[2] k) => (y) { y = Reshape(x, k) }", np.int64([6, 1]), [3, 2]),
    "an output": ("g (float[2,3] x, float[2] k) => (y, z) { y = Neg(x) z = Identity(k) }", np.float32([1, 2]), [3, 4]),
    "a condition": (
        """g (float[2,3] x, bool k) => (y) {
            y = If(k) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Exp(x) }> }""",
        np.True_,
        False,
    ),
    "read in a loop": (
        """g (float[2,3] x, float k) => (y) <int64 n = {30}, bool yes = {1}> {
            y = Loop(n, yes, x) <body = b (int64 i, bool go, float[2,3] a) => (bool on, float[2,3] z) {
                on = Identity(go) z = Add(a, k) }> }""",
        np.float32(0),
        2,
    ),
}


def optional_names(path):
    return [port["name"] for port in inspect(path)["optional_inputs"]]


@pytest.mark.parametrize(("text", "default", "other"), CASES.values(), ids=CASES)
def test_left_out_and_fed_in_the_file_and_after_the_way_back(text, default, other, tmp_path):
    model = model_of(text, weights={"k": default})
    assert_converts(model, X)
    path = convert_text(model, tmp_path)
    data_sets = [X | {"k": np.asarray(k, default.dtype)} for k in (other, default, other)]
    expected, executor = run_onnxruntime(model, data_sets), MnnExecutor(read_model(path))
    assert_runs_close(run_feeding(path, data_sets), expected, "MNN runtime")
    assert_runs_close(map(executor.run, [*data_sets, X]), [*expected, expected[1]], "MNN executor")
    back = onnx.load(onnx2mnn.to_onnx(path).path)
    assert_runs_close(run_onnxruntime(back, [*data_sets, X]), [*expected, expected[1]], "the way back")


def test_either_of_two_may_be_fed(tmp_path):
    text = "g (float[2,3] x, float k, float c) => (y) { m = Mul(x, k) y = Sub(m, c) }"
    path = convert_text(text, tmp_path, weights={"k": np.float32(2), "c": np.float32(2)})
    for fed, y in ({"k": 3.0}, 3 * X["x"] - 2), ({"c": 3.0}, 2 * X["x"] - 3), ({"c": 1.0, "k": 4.0}, 4 * X["x"] - 1):
        np.testing.assert_equal(run_feeding(path, [X | fed]), [{"y": y}])


@pytest.mark.parametrize("static", [False, True])
def test_a_session_uses_the_default_and_a_static_file_has_only_that(static, tmp_path):
    path = convert_text(SCALED, tmp_path, weights={"k": np.float32(2)}, static=static)
    np.testing.assert_equal(run_on_session(path, X, {"y": X["x"]}), {"y": 2 * X["x"]})
    assert optional_names(path) == ([] if static else ["k"])


def test_listed_weights_stay_constants_beside_a_setting(tmp_path):
    text = """g (float[2,3] x, float[3,8] w, float[8] bias, float k) => (y) {
        m = MatMul(x, w) a = Add(m, bias) y = Div(a, k) }"""
    weights = {"w": (3, 8), "bias": (8,), "k": np.float32(2)}
    assert op_counts(assert_converts(text, weights=weights))["Convolution"] == 1
    assert optional_names(convert_text(text, tmp_path, weights=weights)) == ["k"]


def test_before_ir_version_4_every_initializer_was_listed(tmp_path):
    model = model_of(SCALED, 8, ONE)
    model.ir_version = 3
    assert optional_names(convert_text(model, tmp_path)) == []


def test_inspect_lists_it_apart_from_the_inputs(tmp_path):
    facts = inspect(convert_text(SCALED, tmp_path, weights=ONE))
    assert [port["name"] for port in facts["inputs"]] == ["x"]
    assert [(port["name"], port["type"], port["shape"]) for port in facts["optional_inputs"]] == [("k", "float32", [])]


@pytest.mark.parametrize("engines", [REAL, BUNDLED], ids=["real", "bundled"])
def test_verify_feeds_it_where_a_sample_does(engines, tmp_path):
    files, three = converted(tmp_path, SCALED, ONE), {"k": np.array(3, np.float32)}
    write_data_set(tmp_path / "data" / "test_data_set_0", Sample("", X | three, {"y": 3 * X["x"]}), [])
    write_data_set(tmp_path / "data" / "test_data_set_1", Sample("", X, {"y": X["x"]}), [])
    report = onnx2mnn.verify(*files, inputs=tmp_path / "data", **engines)
    assert report.ok and len(report.runs) == 2 and not report.warnings, report.summary
    convert_text(SCALED.replace(", float k", ""), tmp_path, weights=ONE)
    assert onnx2mnn.verify(*files, inputs=tmp_path / "data", **engines).status == "fail"


def test_a_recurrent_layer_may_read_only_a_default(tmp_path):
    text = """g (float[2] a, float[3,1,1] x) => (y, z) <float[3,1,1] x = {1, 2, 3}, float[1,2,1] w = {1, -1},
        float[1,2,2] r = {0, 0, 0, 0}> { y = RNN<hidden_size=2>(x, w, r) z = Neg(a) }"""
    (got,) = run_on_runtime(convert_text(text, tmp_path), [{"a": np.ones(2, np.float32)}])
    np.testing.assert_allclose(got["y"].reshape(3, 2), np.tanh(np.outer([1, 2, 3], [1, -1])), 1e-5)
