import numpy as np
import pytest

from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from tests.runtime_ref.onnx.text_models import parse, run

U = np.float32([[0.1, 0.5, 0.9999999]])


@pytest.mark.parametrize(
    ("node", "x", "asked", "want"),
    [
        ("RandomUniform <shape = [1, 3], low = -1.0, high = 2.0> ()", [], ("uniform", -1, 2), U),
        ("RandomNormalLike <mean = 3.0, dtype = 11> (x)", [0, 0, 0], ("normal", 3, 1), U.astype(np.float64)),
        ("Bernoulli (x)", [0.2, 0.5, 1], ("uniform", 0, 1), np.float32([[1, 0, 1]])),
        ("Multinomial <sample_size = 3> (x)", [0, 0, 0, 0], ("uniform", 0, 1), np.int32([[0, 2, 3]])),
        ("Dropout (x, half, yes)", [1, 2, 3], ("uniform", 0, 1), np.float32([[0, 4, 6]])),
    ],
)
def test_outputs_are_a_function_of_the_draw(node, x, asked, want):
    def draw(node, distribution, shape, a, b):
        assert (node.output, shape, (distribution, a, b)) == (["y"], (1, 3), asked)
        return U

    model = parse(f"g (float[1,?] x) => (float y) <float half = {{0.5}}, bool yes = {{1}}> {{ y = {node} }}")
    got = OnnxExecutor(model).run({"x": np.float32([x])}, draw=draw)["y"]
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("opset", [7, 10, 13])
def test_dropout_outside_training_changes_nothing(opset):
    y, mask = run("g (float[1,3] x) => (float y, bool mask) { y, mask = Dropout (x) }", opset, x=U)
    assert (y == U).all() and mask.all()


def test_default_draws_repeat_by_run_and_differ_by_iteration():
    text = """g () => (float[2,9999] y) <int64 n = {2}> {
        y = Loop (n, "") <body = b (int64 i, bool c) => (bool c, float[9999] z) {
            z = RandomNormal <shape = [9999], mean = 3.0, scale = 2.0> () }> }"""
    (y,) = run(text)
    assert (y == run(text)[0]).all()
    assert [y.mean(), y.std(), np.corrcoef(y)[0, 1]] == pytest.approx([3, 2, 0], abs=0.05)
