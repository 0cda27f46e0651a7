"""A gradient that is sent backwards predicts what a small change of the input does to the output."""

import numpy as np
import pytest

from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.runtime_ref.mnn.tape import Tape
from onnx2mnn.schema.file import read_model
from tests.support import convert_text

SHAPE = 2, 8, 6, 6
WEIGHTS = {"w": (8, 8, 3, 3), "halves": (8, 4, 1, 1), "singles": (8, 1, 3, 3), "m": (6, 6), "gain": (6,)}
WEIGHTS |= {"last": np.int64([-1]), "order": np.int64([3, 0, 3]), "zero": np.float32(0)}
BRANCH = (
    "then_branch = a () => (float[2,8,6,6] p) { p = Tanh(x) }, else_branch = b () => (float[2,8,6,6] q) { q = Neg(x) }"
)
EXACT = [
    "c = Conv<pads=[1,0,1,2], strides=[2,1]>(x, w) y = Relu(c)",
    "y = Conv<group=2>(x, halves)",
    "y = Conv<group=8, dilations=[2,2]>(x, singles)",
    "y = MatMul(x, m)",
    "t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) y = Softmax(s)",
    "y = LayerNormalization(x, gain)",
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    "y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)",
    "g = GlobalAveragePool(x) s = Sigmoid(g) y = Mul(x, s)",
    "r = ReduceMax(x, last) y = Sub(r, x)",
    "g = Gather<axis=1>(x, order) y = Concat<axis=1>(g, x)",
    "k = Less(x, zero) e = Exp(x) y = Where(k, e, x)",
    f"s = ReduceMax<keepdims=0>(x) k = Less(zero, s) y = If<{BRANCH}>(k)",
]


def send_back(body, tmp_path):
    """Return the gradient at the input, the executor, the input and the probe."""
    text = f"g (float[2,8,6,6] x) => (y) {{ {body} }}"
    executor = MnnExecutor(read_model(convert_text(text, tmp_path, weights=WEIGHTS)))
    rng, found = np.random.default_rng(0), []
    x = rng.normal(size=SHAPE).astype("f4")
    tape = Tape(lambda call, _: (lambda g, _: found.append(g)) if call.op.type == "Input" else None, rng)
    y = executor.trace({"x": x}, tape.record)["y"]
    tape.send_back([(y, probe := rng.normal(size=y.shape).astype("f4"))])
    return found[0], executor, x, probe


@pytest.mark.parametrize("body", EXACT)
def test_the_gradient_predicts_a_small_change(body, tmp_path):
    gradient, executor, x, probe = send_back(body, tmp_path)
    step = 1e-3 * np.sign(gradient) * np.random.default_rng(1).uniform(size=SHAPE).astype("f4")
    change = executor.run({"x": x + step})["y"] - executor.run({"x": x})["y"]
    assert np.vdot(gradient, step) == pytest.approx(np.vdot(probe, change), rel=0.03)
    assert np.abs(gradient).sum() > 0


def test_an_op_without_a_rule_passes_on_a_gradient_of_the_right_size(tmp_path):
    gradient, _, _, probe = send_back("y = CumSum(x, last)", tmp_path)
    assert np.linalg.norm(gradient) == pytest.approx(np.linalg.norm(probe[..., ::-1].cumsum(-1)), rel=0.25)
