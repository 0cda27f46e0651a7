"""A large weight that several layers use is packed once, in a file that needs modules anyway."""

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.net import all_ops
from tests.harness.arm import needs_arm
from tests.harness.half import holds, on_arm
from tests.harness.old_release import OLD_PYTHON, needs_old
from tests.harness.runtime import run_on_runtime
from tests.support import assert_converts, assert_runs_close, convert_text, feeds_for, model_of

WEIGHTS = {"w": np.random.default_rng(0).normal(0, 512**-0.5, (512, 512)).astype(np.float32)}
LAYERS = "a = MatMul(s, w) t = Tanh(a) b = MatMul(t, w) c = MatMul(b, w) d = Add(a, c)"
PLAIN = f"g (float[N,512] s) => (d) {{ {LAYERS} }}"
SLICED = f"g (float[9,512] x, int64[1] n) => (d) <int64[1] zero = {{0}}> {{ s = Slice(x, zero, n, zero) {LAYERS} }}"
BRANCHES = """g (bool c, float[N,512] x) => (y) { y = If(c) <then_branch = t () => (p) { p = MatMul(x, w) },
    else_branch = e () => (q) { m = Tanh(x) r = MatMul(m, w) q = MatMul(r, w) }> }"""
CALLS = {
    SLICED: [{"n": [3]}, {"n": [3]}, {"n": [0]}, {"n": [9]}],
    BRANCHES: [{"c": True, "N": 2}, {"c": False, "N": 2}, {"c": False, "N": 0}, {"c": True, "N": 5}],
}
each_model = pytest.mark.parametrize("text", CALLS, ids=["sliced", "branches"])


def count_convolutions(path):
    return sum(op.type == "Convolution" for op in all_ops(read_model(path).net))


@each_model
def test_every_use_calls_one_layer(text, tmp_path):
    assert count_convolutions(convert_text(text, tmp_path, weights=WEIGHTS)) == 1
    assert_converts(text, *CALLS[text], weights=WEIGHTS, atol=1e-5)


def test_a_file_for_the_session_api_gets_no_subgraph(tmp_path):
    assert count_convolutions(convert_text(PLAIN, tmp_path, weights=WEIGHTS)) == 3


@each_model
@pytest.mark.parametrize("options", [{}, {"external_weights": True}, {"weight_bits": 8}], ids=str)
def test_the_file_is_verified_and_converted_back(text, options, tmp_path):
    path, model = convert_text(text, tmp_path, weights=WEIGHTS, **options), model_of(text, weights=WEIGHTS)
    assert count_convolutions(path) == 1
    assert onnx2mnn.verify(model, path).ok
    onnx2mnn.to_onnx(path, tmp_path / "back.onnx")
    assert onnx2mnn.verify(tmp_path / "back.onnx", path).ok


def make_calls(text):
    model = model_of(text, weights=WEIGHTS)
    return [feeds_for(model, given, seed) for seed, given in enumerate(CALLS[text] * 2)]


@needs_old
@each_model
def test_the_oldest_runtime_agrees(text, tmp_path):
    path, calls = convert_text(text, tmp_path, weights=WEIGHTS, target_version="3.0"), make_calls(text)
    assert_runs_close(run_on_runtime(path, calls, python=OLD_PYTHON), run_on_runtime(path, calls), "MNN 3.0.0")


@needs_arm
@pytest.mark.parametrize("target", [None, "arm-fp16"])
def test_each_call_reads_its_own_operand_in_half_precision(target, tmp_path):
    path, calls = convert_text(SLICED, tmp_path, weights=WEIGHTS, target=target), make_calls(SLICED)
    assert count_convolutions(path) == 1
    assert holds(on_arm, path, calls, run_on_runtime(path, calls))
