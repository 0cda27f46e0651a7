import random
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx2mnn
from tests import ROOT
from tests.harness.folders import settings_of
from tests.harness.round_trip import UNLOADABLE, come_back
from tests.harness.runtime import run_on_runtime
from tests.support import model_of, run_onnxruntime
from tests.transforms.reverse.support import operators, round_trip

DENSE = "g (float[n,t,32] x) => (float[n,t,16] y) { p = MatMul(x, w) y = Add(p, c) }"
DENSE_WEIGHTS = {"w": (32, 16), "c": (16,)}
LOOP = """g (int64 count, float[n] x) => (float[n] y, float[k,n] all) {
    go = Constant <value = bool {1}> ()
    y, all = Loop <body = body (int64 i, bool on, float[n] s) => (bool more, float[n] next, float[n] each) {
        more = Identity(on) next = Add(s, x) each = Neg(next)
    }> (count, go, x)
}"""
BRANCH = """g (bool c, float[n] x) => (float[m] y) {
    y = If <then_branch = t () => (float[n] a) { a = Relu(x) },
            else_branch = e () => (float[m] z) { z = Concat <axis = 0> (x, x) }> (c)
}"""


@pytest.mark.parametrize(("kind", "count"), [("node", 200), ("field", 30)])
def test_a_seeded_sample_of_the_cases_survives(kind, count, tmp_path):
    command = [sys.executable, "-m", f"tests.cases.{kind}", str(tmp_path / "cases")]
    subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    cases, statuses = sorted(path.parent for path in tmp_path.rglob("model.onnx")), {}
    for case in random.Random(0).sample(cases, count):
        try:
            converted = onnx2mnn.convert(case / "model.onnx", tmp_path / "model.mnn").path
        except onnx2mnn.RefusedError:
            continue
        statuses[case.name] = come_back(case, converted, settings_of(case))
    assert len(statuses) > count // 2
    assert not {name: status for name, status in statuses.items() if status not in (0, UNLOADABLE)}


@pytest.mark.parametrize("by_peer", [False, True])
def test_control_flow(by_peer, tmp_path):
    assert operators(round_trip(tmp_path, LOOP, {"count": 1}, {"count": 4, "n": 2}, by_peer=by_peer))["Loop"] == 1
    assert operators(round_trip(tmp_path, BRANCH, {"c": True}, {"c": False}, by_peer=by_peer))["If"] == 1


def test_the_peers_tensor_arrays_are_sequences_again(tmp_path):
    text = """g (float[4,3] x, int64 count) => (float[k,3] y, float[3] z, float[8,3] twice) {
        rows = SplitToSequence <keepdims = 0> (x)
        z = SequenceAt(rows, count)
        pair = SequenceConstruct(x, x)
        twice = ConcatFromSequence <axis = 0> (pair)
        none = SequenceEmpty()
        go = Constant <value = bool {1}> ()
        all = Loop <body = body (int64 i, bool on, seq(float[3]) s) => (bool more, seq(float[3]) longer) {
            more = Identity(on) row = SequenceAt(rows, i) low = Neg(row) longer = SequenceInsert(s, low)
        }> (count, go, none)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
    }"""
    assert operators(round_trip(tmp_path, text, {"count": 1}, {"count": 3}, by_peer=True))["SequenceInsert"] == 1


@pytest.mark.parametrize("options", [{"fp16": True}, {"weight_bits": 8}, {"external_weights": True}])
def test_stored_weights(options, tmp_path):
    round_trip(tmp_path, DENSE, weights=DENSE_WEIGHTS, rtol=0.15, **options)


@pytest.mark.parametrize("flags", [["--fp16"], ["--weightQuantBits", "8"], ["--saveExternalData"]])
def test_stored_weights_of_the_peer(flags, tmp_path):
    round_trip(tmp_path, DENSE, {"n": 1}, {"n": 2, "t": 5}, weights=DENSE_WEIGHTS, rtol=0.15, by_peer=True, flags=flags)


def test_int8_convolutions_are_quantised_again(tmp_path):
    text = """g (float[1,16,6,6] x) => (float[1,8,4,4] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear <axis = 0> (codes, scales)
        c = Conv(d, w) r = QuantizeLinear(c, s, z) y = DequantizeLinear(r, s, z)
    }"""
    codes = np.random.default_rng(0).integers(-60, 60, (8, 16, 3, 3)).astype(np.int8)
    weights = {"s": np.float32(0.03), "z": np.int8(3), "codes": codes, "scales": np.full(8, 2e-3, np.float32)}
    back = round_trip(tmp_path, text, weights=weights, rtol=0.04)
    assert operators(back) >= Counter(QuantizeLinear=2, DequantizeLinear=3, Conv=1)


def test_onnx_runtime_can_optimise_int8_that_is_reshaped(tmp_path):
    text = """g (float[n,16] x) => (float[n,8] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear(codes, s)
        c = MatMul(d, w) r = QuantizeLinear(c, s, z) y = DequantizeLinear(r, s, z)
    }"""
    weights = {"s": np.float32(0.03), "z": np.int8(3), "codes": np.arange(128).astype(np.int8).reshape(16, 8) % 9}
    back = round_trip(tmp_path, text, weights=weights, rtol=0.04)
    assert onnxruntime.InferenceSession(back.SerializeToString()).get_outputs()[0].name == "y"


def test_a_computed_size_of_zero_stays_zero(tmp_path):
    text = "g (float[a,b] x, int64[2] to) => (float[c,d] y) { y = Reshape <allowzero = 1> (x, to) }"
    round_trip(tmp_path, text, {"a": 3, "b": 0, "to": [0, 7]}, {"a": 2, "b": 3, "to": [3, 2]})


def test_a_row_that_is_masked_throughout_gives_zeros(tmp_path):
    text = """g (float[2,3] x, bool[2,3] keep) => (float[2,3] y) {
        m = Where(keep, x, low) p = Softmax(m) bad = IsNaN(p) y = Where(bad, zero, p)
    }"""
    keep = [[False] * 3, [True, False, True]]
    round_trip(tmp_path, text, {"keep": keep}, weights={"low": np.float32("-inf"), "zero": np.float32(0)})


@pytest.mark.parametrize("size", ["20000", "n"])
def test_random_nodes_keep_their_distributions_and_are_independent(size, tmp_path):
    text = f"""g (float[{size}] x) => (float[{size}] u, float[{size}] v, float[{size}] w) {{
        u = RandomUniformLike <low = 2.0, high = 4.0, seed = 5.0> (x)
        v = RandomUniformLike <low = 2.0, high = 4.0, seed = 5.0> (x)
        w = RandomNormalLike <mean = 1.0, scale = 3.0> (x)
    }}"""
    converted = onnx2mnn.convert(model_of(text), tmp_path / "model.mnn").path
    back = onnx.load(onnx2mnn.to_onnx(converted).path)
    (got,) = run_onnxruntime(back, [{"x": np.zeros(20000, np.float32)}])
    assert sum(count for name, count in operators(back).items() if name.startswith("Random")) == 3
    np.testing.assert_allclose(
        [got["u"].min(), got["v"].max(), got["w"].mean(), got["w"].std()], [2, 4, 1, 3], atol=0.1
    )
    assert abs(np.corrcoef(got["u"], got["v"])[0, 1]) < 0.05
    assert onnx2mnn.verify(back, converted).ok


def test_noise_from_a_seed_input_is_the_same_noise(tmp_path):
    model = model_of("g (float[500] x) => (float[500] y) { y = RandomUniformLike(x) }")
    converted = onnx2mnn.convert(model, tmp_path / "model.mnn", random="seed-input").path
    feeds = {"x": np.zeros(500, np.float32), "seed": np.array([7], np.int32)}
    (got,) = run_onnxruntime(onnx.load(onnx2mnn.to_onnx(converted).path), [feeds])
    np.testing.assert_allclose(got["y"], run_on_runtime(converted, [feeds])[0]["y"], atol=1e-6)
