"""`onnx2mnn.InferenceSession` behaves as ONNX Runtime's session does."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import onnx2mnn
from tests.converter.interface.models import CACHE, frames, run_in_sequence, stream
from tests.converter.verify.models import as_foreign, rewrite, stack
from tests.support import model_of

TYPES = """g (int64[N] ids, bool[N] keep, float16[2] h, double d, uint8[K] u, int8[2] s, uint32[1] w)
    => (int64[N] next, bool[N] drop, float16[2] g, double e, uint8[K] same, int8[2] t, uint32[1] v) {
    next = Add(ids, ids) drop = Not(keep) g = Neg(h) e = Neg(d) same = Identity(u) t = Neg(s) v = Add(w, w) }"""
FEEDS = {
    "ids": np.int64([1, 2, 3]),
    "keep": np.array([True, False, True]),
    "h": np.float16([0.5, -2]),
    "d": np.array(1.5),
    "u": np.zeros(0, np.uint8),
    "s": np.int8([3, -4]),
    "w": np.uint32([7]),
}


@pytest.fixture
def session_of(tmp_path):
    def make(model, **options):
        return onnx2mnn.InferenceSession(onnx2mnn.convert(model_of(model), tmp_path / "m.mnn", **options).path)

    return make


def test_it_has_the_models_own_interface(session_of):
    (model := model_of(TYPES)).metadata_props.add(key="labels", value="cat,dog")
    ours, theirs = session_of(model), onnxruntime.InferenceSession(model.SerializeToString())
    for ports in "get_inputs", "get_outputs":
        assert getattr(ours, ports)() == [(x.name, x.type, x.shape) for x in getattr(theirs, ports)()]
    assert ours.get_modelmeta().custom_metadata_map == {"labels": "cat,dog"}
    assert ours.get_providers() == ["CPUExecutionProvider"]
    for names in None, ["drop", "next"]:
        for got, want in zip(ours.run(names, FEEDS), theirs.run(names, FEEDS), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_a_type_that_numpy_lacks(session_of):
    session = session_of("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }")
    (y,) = session.run(None, {"x": np.array([1.5, -2], ml_dtypes.bfloat16)})
    assert (session.get_inputs()[0].type, y.dtype, y.tolist()) == ("tensor(bfloat16)", ml_dtypes.bfloat16, [-1.5, 2])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ids": np.int64([1, 2, 2**40])}, "'ids' has the value 1099511627776"),
        ({"w": np.uint32([2**31])}, "'w' has the value"),
        ({"s": [1, 200]}, "'s' has the value 200"),
        ({"keep": [0, 1, 2]}, "'keep' has the value 2"),
        ({"d": np.array(1e300)}, "'d' has the value"),
        ({"ids": np.float32([1, 2, 3])}, "'ids' takes int64 values"),
        ({"h": np.ones(3, np.float16)}, r"'h' has the shape \[2\], not \[3\]"),
        ({"h": [[1], [1, 2]]}, "'h' takes an array"),
        ({"keep": None}, "'keep' is missing"),
        ({"idz": [1]}, "did you mean 'ids'"),
    ],
)
def test_what_does_not_fit_is_named(session_of, change, words):
    with pytest.raises(onnx2mnn.UsageError, match=words):
        session_of(TYPES).run(None, {name: x for name, x in (FEEDS | change).items() if x is not None})


def test_any_layout_in_memory_is_read_and_results_are_the_callers(session_of):
    session, x = session_of("g (float[2,3] x) => (y) { y = Neg(x) }"), np.arange(6, dtype=np.float32).reshape(3, 2).T
    results = [session.run(None, {"x": given})[0] for given in (x, (x + 1).astype(">f4"), (x + 2).tolist())]
    assert np.array_equal(results, [-x, -x - 1, -x - 2])


def test_a_call_that_is_not_valid_raises_and_the_next_one_works(session_of):
    session = session_of("g (int64[N] a, int64[M] b) => (y) { q = Div(a, b) y = Greater(q, a) }")
    with pytest.raises(onnx2mnn.RunError, match="'y' is not valid"):
        session.run(None, {"a": [4], "b": [0]})
    with pytest.raises(onnx2mnn.RunError, match=r"a \[2\], b \[3\]"):
        session.run(None, {"a": [4, 4], "b": [1, 1, 1]})
    assert session.run(None, {"a": [-4], "b": [2]})[0].tolist() == [True]


def test_an_input_with_a_default_may_be_fed(session_of):
    session = session_of("g (float[1] x, float[1] gain = {2}) => (y) { y = Mul(x, gain) }")
    assert [port.name for port in session.get_overridable_initializers()] == ["gain"]
    assert [session.run(None, {"x": [3], **more})[0].item() for more in ({}, {"gain": [5]}, {})] == [6, 15, 6]


@pytest.mark.parametrize("random", ["fresh", "seed-input"])
def test_every_launch_draws_anew(session_of, random):
    sessions = [session_of("g (float[8] x) => (y) { y = RandomNormalLike(x) }", random=random) for _ in range(2)]
    assert [port.name for port in sessions[0].get_inputs()] == ["x"]
    assert not np.array_equal(*(session.run(None, {"x": np.zeros(8)}) for session in sessions))


@pytest.mark.parametrize("options", [{}, {"static": True, "input_shapes": {"x": [2, 8], "state": [2, 8]}}])
def test_it_carries_the_state(session_of, options):
    session, calls = session_of(stream(), state={"after": "state"}, **options), [{"x": x} for x in frames(6, 2, 8)]
    want = run_in_sequence(stream(), calls, state=np.zeros((2, 8), np.float32))
    for _ in range(2):
        np.testing.assert_allclose([session.run(["y"], feeds)[0] for feeds in calls], want, atol=1e-5)
        session.reset_state()


def test_a_cache_grows_from_nothing(session_of):
    session, empty = session_of(CACHE, state={"present_*": "past_*"}), np.zeros((1, 0, 4), np.float32)
    calls = [{"x": x[:, : 1 + k % 2]} for k, x in enumerate(frames(6, 1, 2, 4))]
    want = run_in_sequence(model_of(CACHE), calls, past_0=empty, past_1=empty)
    np.testing.assert_allclose([session.run(["y"], feeds)[0] for feeds in calls], want, rtol=1e-5)


def test_a_state_that_is_the_last_input_is_not_written_over(session_of):
    text = """g (float[2] x, float[2] state, bool c) => (y, after) { y = Sub(x, state)
        after = If <then_branch = t () => (a) { a = Identity(x) }, else_branch = e () => (b) { b = Neg(x) }> (c) }"""
    session = session_of(text, state={"after": "state"})
    assert [session.run(["y"], {"x": [x, x], "c": True})[0][0] for x in (1, 3, 7)] == [1, 2, 4]


def test_threads_share_it(session_of):
    session, inputs = session_of("g (float[N] x) => (y) { y = Neg(x) }"), [np.full(1 + k % 7, k) for k in range(200)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: session.run(None, {"x": x})[0], inputs))
    assert np.array_equal(np.concatenate(outputs), -np.concatenate(inputs))


def test_files_that_it_cannot_take(tmp_path):
    text, weights = stack(1)
    model, weight_file = onnx2mnn.convert(
        model_of(text, weights=weights), tmp_path / "m.mnn", external_weights=True
    ).files
    assert onnx2mnn.InferenceSession(model).run(None, {"x0": np.ones((1, 16, 6, 6))})[0].any()
    weight_file.unlink()
    with pytest.raises(onnx2mnn.BadFileError, match=r"m\.mnn\.weight is missing"):
        onnx2mnn.InferenceSession(model)
    with pytest.raises(onnx2mnn.BadFileError, match="not an MNN model"):
        onnx2mnn.InferenceSession(stream().SerializeToString())
    rewrite(path := onnx2mnn.convert(stream(), model).path, as_foreign)
    with pytest.raises(onnx2mnn.BadFileError, match="convert the model with onnx2mnn"):
        onnx2mnn.InferenceSession(path)


def test_it_loads_from_bytes_and_imports_neither_onnx_nor_the_compiler(tmp_path):
    program = """import sys, onnx2mnn
session = onnx2mnn.InferenceSession(open(sys.argv[1], "rb").read())
assert session.run(None, {"x": [[1] * 8], "state": [[0] * 8]})[0].shape == (1, 1)
assert not [name for name in sys.modules if name == "onnx" or name.startswith("onnx2mnn.transforms")]"""
    subprocess.run([sys.executable, "-c", program, onnx2mnn.convert(stream(), tmp_path / "m.mnn").path], check=True)
