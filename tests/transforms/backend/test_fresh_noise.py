"""By default every call of a file draws anew, and the file has the inputs and outputs of the model."""

from itertools import combinations

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.inspection.description import inspect
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.schema.file import read_model
from tests.converter.verify.models import BUNDLED, converted, rewrite
from tests.harness.arm import needs_arm, run_on_arm
from tests.harness.calls import run_feeding, run_on_one_session
from tests.harness.runtime import run_on_runtime
from tests.support import assert_close, convert_text, run_onnxruntime

NOISE = "g (float[N] x) => (float[N] y) { [noise] e = RandomNormalLike(x) y = Add(x, e) }"
FIXED = NOISE.replace("[N]", "[2000]")
BRANCH = """g (float[N] x) => (float[N] y) <float one = {1}> { top = ReduceMax<keepdims=0>(x) c = Less(top, one)
    y = If(c) <then_branch = t () => (float[N] a) { a = RandomNormalLike(x) },
               else_branch = e () => (float[N] b) { b = Neg(x) }> }"""
LOOP = """g (float[N] x) => (float[N] y) <int64 four = {4}, bool yes = {1}> {
    y = Loop(four, yes, x) <body = b (int64 i, bool go, float[N] sum) => (bool on, float[N] next) {
        on = Identity(go) e = RandomNormalLike<scale=0.5>(sum) next = Add(sum, e) }> }"""
GRAPHS = pytest.mark.parametrize("text", [NOISE, FIXED, BRANCH, LOOP], ids=["plain", "fixed", "if", "loop"])
ZEROS = {"x": np.zeros(2000, np.float32)}


def assert_fresh(runs):
    """Each run has standard normal numbers, which are not correlated with those of another."""
    draws = [run["y"] for run in runs]
    for y in draws:
        assert y.shape == (2000,) and abs(y.mean()) < 0.15 and abs(y.std() - 1) < 0.1
    for y, z in combinations(draws, 2):
        assert abs(np.corrcoef(y, z)[0, 1]) < 0.15


@GRAPHS
def test_each_call_draws_anew_as_the_bundled_executor_does(text, tmp_path):
    path = convert_text(text, tmp_path)
    facts, executor = inspect(path), MnnExecutor(read_model(path))
    names = [[port["name"] for port in facts[key]] for key in ("inputs", "optional_inputs", "outputs")]
    assert names == [["x"], ["seed"], ["y"]] and facts["seed"] == "seed"
    runs = run_on_runtime(path, [ZEROS] * 3)
    assert_fresh(runs)
    for run in runs:
        assert_close(executor.run(ZEROS)["y"], run["y"])


@pytest.mark.parametrize(
    "text",
    [
        "g () => (y) { y = RandomUniform<shape=[64]>() }",
        "g () => (y) { y = RandomNormal<shape=[64], seed=3.0>() }",
        "g () => (y) <float[1,4] p = {0, 0, 0, 0}> { y = Multinomial<sample_size=64, seed=7.0>(p) }",
        "g () => (y) <float p = {0.5}, int64[1] n = {64}> { all = Expand(p, n) y = Bernoulli(all) }",
        "g () => (y) <float p = {0.5}, int64[1] n = {64}, bool yes = {1}> { x = Expand(p, n) y = Dropout(x, p, yes) }",
    ],
)
def test_a_draw_from_constants_is_not_folded(text, tmp_path):
    runs = run_on_runtime(convert_text(text, tmp_path), [{}] * 3)
    assert len({run["y"].tobytes() for run in runs}) == 3


def test_a_change_of_shape_does_not_restart_the_stream(tmp_path):
    path, data_sets = convert_text(NOISE, tmp_path), [ZEROS, {"x": np.zeros(7, np.float32)}] * 3
    assert_fresh(run_on_runtime(path, data_sets)[::2])
    assert_fresh(run_on_one_session(path, data_sets, {"y": ZEROS["x"]})[::2])


@pytest.mark.parametrize("static", [False, True])
def test_a_session_draws_what_a_module_does(static, tmp_path):
    path = convert_text(FIXED, tmp_path, static=static)
    runs = run_on_one_session(path, [ZEROS] * 3, {"y": ZEROS["x"]})
    assert_fresh(runs)
    np.testing.assert_equal(run_on_runtime(path, [ZEROS] * 3), runs)


@needs_arm
@pytest.mark.parametrize("text", [NOISE, LOOP], ids=["plain", "loop"])
def test_a_default_file_in_half_precision(text, tmp_path):
    assert_fresh(run_on_arm(convert_text(text, tmp_path), [ZEROS] * 3, "fp16"))


@GRAPHS
def test_a_seed_that_is_fed_chooses_the_draws(text, tmp_path):
    path = convert_text(text, tmp_path)
    data_sets = [ZEROS | {"seed": np.int32([seed])} for seed in (5, 6, -(2**31), 5)]
    *runs, again = run_feeding(path, data_sets)
    assert_fresh(runs)
    np.testing.assert_equal(again, runs[0])
    assert_close(MnnExecutor(read_model(path)).run(data_sets[0])["y"], again["y"])


def test_the_seed_gives_way_to_an_input_of_its_name(tmp_path):
    path = convert_text(NOISE.replace("x", "seed"), tmp_path)
    assert inspect(path)["seed"] == "seed_"
    assert_fresh(run_feeding(path, [{"seed": ZEROS["x"], "seed_": [seed]} for seed in (1, 2)]))


def test_native_noise_repeats(tmp_path):
    path = convert_text(NOISE, tmp_path, random="native")
    np.testing.assert_equal(*run_on_runtime(path, [ZEROS] * 2))
    assert inspect(path)["seed"] is None


def stop_counting(net):
    """Remove the op that writes the number of the call back into its constant."""
    constants = {op.outputs[0] for op in net.ops if op.type == "Const"}
    (writer,) = (op for op in net.ops if op.type != "Const" and op.outputs[0] in constants)
    net.ops = [op for op in net.ops if op is not writer]


@pytest.mark.parametrize("engines", [{"mnn_engine": "mnn"}, BUNDLED], ids=["real", "bundled"])
def test_verify_fails_a_file_that_claims_to_be_fresh_and_repeats(engines, tmp_path):
    model, path = converted(tmp_path, FIXED)
    assert onnx2mnn.verify(model, path, runs=1, **engines).ok
    rewrite(path, stop_counting)
    report = onnx2mnn.verify(model, path, runs=1, **engines)
    assert report.status == "fail" and "a second call drew the same numbers" in str(report.checks)


@GRAPHS
def test_noise_is_still_fresh_after_the_way_back(text, tmp_path):
    back = onnx.load(onnx2mnn.to_onnx(convert_text(text, tmp_path)).path)
    assert [port.name for port in back.graph.input] == ["x"]
    assert_fresh(run_onnxruntime(back, [ZEROS] * 3))
