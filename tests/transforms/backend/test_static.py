"""The static form, on both APIs of the runtime, on the bundled executor and, if there is one, the smallest build."""

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from onnx2mnn.schema.enums import Usage
from tests.converter.verify.models import BUNDLED, REAL, alter_weight, converted, stack
from tests.harness import mini
from tests.harness.session import run_on_session
from tests.support import assert_converts, assert_runs_close, feeds_for, model_of, run_onnxruntime

WEIGHTS = {
    "w": (8, 3, 3, 3),
    "dense": (5, 7),
    "table": (9, 4),
    "row": (5,),
    "wx": (1, 16, 5),
    "wh": (1, 16, 4),
    "one": np.int64([1]),
    "two": np.int64([2]),
    "axis": np.int64(1),
    "back": np.int64([-1]),
    "far": np.int64([-9]),
    "margins": np.int64([0, 1, 2, 0, 2, 1]),
    "times": np.int64([2, 1, 3]),
    "scales": np.float32([1, 1, 1.5, 2.5]),
    "places": np.int64([[1], [0], [1]]),
    "updates": (3, 4, 5),
}
X, IMAGE = "float[2,4,5] x", "float[2,3,6,7] x"
MODELS = {
    "convolution": (IMAGE, "c = Conv(x, w) r = Relu(c) p = MaxPool<kernel_shape=[2,2]>(r) y = Flatten(p)"),
    "packed operands": (IMAGE, "c = Conv(x, w) m = GlobalAveragePool(c) s = Mul(c, m) y = Concat<axis=1>(s, c)"),
    "resize": (IMAGE, 'y = Resize<mode="linear">(x, "", scales)'),
    "views": (X, "t = Transpose<perm=[2,0,1]>(x) s = Slice(t, back, far, two, back) y = Tile(s, times)"),
    "split": (X, "a, b = Split<axis=1, num_outputs=2>(x) y = Sub(a, b)"),
    "pad": (X, 'a = Pad<mode="reflect">(x, margins) b = Pad<mode="edge">(a, margins) y = Pad(b, margins)'),
    "broadcast": (X, "a = Add(x, row) g = Greater(x, row) y = Where(g, a, row)"),
    "products": (X, "t = Transpose<perm=[0,2,1]>(x) a = MatMul(t, x) s = Softmax(a) y = MatMul(s, dense)"),
    "sums": (X, "c = CumSum<reverse=1, exclusive=1>(x, axis) e = Elu(c) y = ReduceMax<keepdims=0>(e)"),
    "gather": ("int64[2,3] x", "y = Gather(table, x)"),
    "scatter, which sorts constants": (X, 'y = ScatterND<reduction="max">(x, places, updates)'),
    "lstm": (X, "y = LSTM<hidden_size=4>(x, wx, wh)"),
    "an unused input": (f"{X}, float[2] unused", "y = Neg(x)"),
    "a constant output": (X, "d, mask = Dropout(x) y = Identity(mask)"),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_onnxs_values(name, tmp_path):
    model = model_of("g ({}) => (y) {{ {} }}".format(*MODELS[name]), weights=WEIGHTS)
    assert assert_converts(model, {}, {}, static=True).usage == Usage.INFERENCE_STATIC
    data_sets = [feeds_for(model, {}, seed) for seed in range(2)]
    expected = run_onnxruntime(model, data_sets)
    path = onnx2mnn.convert(model, tmp_path / "model.mnn", static=True).path
    assert_runs_close([run_on_session(path, data_sets[0], expected[0])], expected[:1], "session")
    if mini.LIBRARY:
        assert_runs_close(mini.run_on_mini(path, data_sets, ["y"]), expected, "smallest build")


BRANCHES = "then_branch = t () => (a) { a = Abs(x) }, else_branch = e () => (b) { b = Neg(x) }"


@pytest.mark.parametrize(
    ("text", "options", "why"),
    [
        ("(float[n] x) => (y) { y = Neg(x) }", {}, "x has no fixed shape; give it one with --input-shape"),
        ("(float[2] x) => (y) { y = NonZero(x) }", {}, "a shape depends on data"),
        (f"(float[2] x, bool c) => (y) {{ y = If <{BRANCHES}> (c) }}", {}, "control flow"),
        ("(float[0] x) => (y) { y = Neg(x) }", {}, "empty"),
        ("(float[2] x) => (x) { }", {}, "only passed on"),
        ("(float[2] x) => (y) { y = Neg(x) }", {"external_weights": True}, ".weight file"),
        ("(float[2] x) => (y) { y = Neg(x) }", {"target": "arm-fp16"}, "half precision"),
    ],
)
def test_otherwise_the_ordinary_file_and_why(text, options, why, tmp_path):
    done = onnx2mnn.convert(model_of(f"g {text}"), tmp_path / "asked.mnn", static=True, **options)
    (note,) = [note for note in done.notes if note.topic == "static"]
    asked = onnx2mnn.inspect(done.path)
    plain = onnx2mnn.inspect(onnx2mnn.convert(model_of(f"g {text}"), tmp_path / "plain.mnn", **options).path)
    assert why in note.text and not asked["static"] and asked["graph"] == plain["graph"]


@pytest.mark.parametrize("engines", [REAL, BUNDLED])
def test_verify_finds_the_faulty_node(engines, tmp_path):
    files = converted(tmp_path, *stack(3), static=True, input_shapes={"x0": [1, 16, 6, 6]})
    assert onnx2mnn.verify(*files, **engines).ok
    alter_weight(files[1], "layer1")
    assert onnx2mnn.verify(*files, **engines).first_divergence.node == "layer1"


def test_mnnconverts_flag_writes_it_and_to_onnx_refuses_it(tmp_path):
    model, path = converted(tmp_path, *stack(1))
    assert main(["-f", "ONNX", f"--modelFile={model}", f"--MNNModel={path}", "--saveStaticModel", "--batch=2"]) == 0
    assert onnx2mnn.inspect(path)["static"]
    with pytest.raises(onnx2mnn.RefusedError, match="static form"):
        onnx2mnn.to_onnx(path, tmp_path / "back.onnx")
