"""What is folded into a convolution, what must not be, and the layout around it."""

import numpy as np
import pytest

from tests.support import assert_converts, op_counts

WEIGHTS = {
    "w": (8, 8, 3, 3),  # with fewer channels, a convolution gets a faster form of several ops
    "c": (8, 1, 1),
    "d": (8, 1, 1),
    "row": (6,),
    **dict.fromkeys(("gamma", "beta", "mean"), (8,)),
    "variance": np.float32([0.5, 1, 2, 3] * 2),
    "zero": np.float32(0),
    "six": np.float32(6),
    "five": np.float32(5),
}
CONV = "Conv<pads=[1,1,1,1]>"


def ops_of(body, outputs="y", weights=WEIGHTS):
    net = assert_converts(f"g (float[N,8,H,6] x) => ({outputs}) {{ {body} }}", {}, {"N": 1, "H": 5}, weights=weights)
    return [op.type for op in net.ops if op.type not in ("Input", "Const", "ConvertTensor")]


@pytest.mark.parametrize(
    "body",
    [
        f"a = {CONV}(x, w) n = BatchNormalization(a, gamma, beta, mean, variance) y = Relu(n)",
        f"a = {CONV}(x, w) m = Mul(c, a) s = Sub(m, d) y = Clip(s, zero, six)",
        f"a = Mul(x, c) y = {CONV}(a, w)",
        "a = Add(x, c) y = Conv(a, w)",
        "p = Constant<value_ints=[0,0,1,0,0,0,1,1]>() a = Pad(x, p) y = Conv(a, w)",
    ],
)
def test_folds_into_one_convolution(body):
    assert ops_of(body) == ["Convolution"]


def test_a_scale_folds_into_a_transposed_convolution():
    assert ops_of("a = ConvTranspose(x, w) y = Mul(a, c)") == ["Deconvolution"]


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"a = {CONV}(x, w) y = Mul(a, row)", "BinaryOp"),
        (f"a = {CONV}(x, w) y = Clip(a, zero, five)", "ReLU6"),
        (f"a = {CONV}(x, w) y = LeakyRelu(a)", "ReLU"),
        (f"a = {CONV}(x, w) r = Relu(a) y = Add(r, c)", "BinaryOp"),
        (f"a = Add(x, c) y = {CONV}(a, w)", "BinaryOp"),
        ("p = Constant<value_ints=[0,0,1,1,0,0,1,1]>() a = Pad(x, p, six) y = Conv(a, w)", "Concat"),
    ],
)
def test_stays_outside_the_convolution(body, left):
    assert left in ops_of(body)


def test_a_convolution_with_a_second_user_is_not_repeated():
    assert ops_of(f"a = {CONV}(x, w) y = Relu(a)", "y, a") == ["Convolution", "ReLU"]


def test_a_stack_of_convolutions_is_packed_once():
    body = f"a = {CONV}(x, w) s = Sigmoid(a) m = ReduceMean(s, axes) p = Mul(a, m) e = {CONV}(p, w) r = Add(e, a) "
    text = f"g (float[N,8,H,6] x) => (y) <int64[2] axes = {{2, 3}}> {{ {body} y = Relu(r) }}"
    counts = op_counts(assert_converts(text, weights=WEIGHTS))
    assert (counts["Pooling"], counts["ReLU"]) == (1, 0)
    assert counts["ConvertTensor"] == 4  # the two ends, the means of the tiles, and the mean of those


def test_one_dimensional_convolutions_do_not_reshape_between_layers():
    text = "g (float[N,4,L] x) => (y) { a = Conv(x, w) t = Tanh(a) e = Conv<pads=[1,1]>(t, w) y = Add(e, a) }"
    counts = op_counts(assert_converts(text, {"L": 9}, weights={"w": (4, 4, 3)}))
    assert counts["ConvertTensor"] == 2 and counts["Squeeze"] + counts["Unsqueeze"] + counts["Reshape"] == 2


def test_a_dense_layer_is_a_convolution_at_any_batch_size():
    text = "g (float[B,S,5] x) => (y) { a = MatMul(x, w) s = Add(a, bias) r = Relu(s) y = MatMul(r, v) }"
    runs = {"B": 2, "S": 3}, {"B": 1, "S": 1}, {"B": 2, "S": 0}
    counts = op_counts(assert_converts(text, *runs, weights={"w": (5, 7), "bias": (7,), "v": (7, 2)}))
    assert (counts["Convolution"], counts["ConvertTensor"], counts["MatMul"], counts["ReLU"]) == (2, 2, 0, 0)


@pytest.mark.parametrize(("outputs", "root", "products"), [("y", 4, 0), ("y, q", 4, 1), ("y", 5, 1)])
def test_an_exact_attention_scale_goes_into_a_projection_that_is_not_shared(outputs, root, products):
    body = "q = MatMul(x, w) k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) y = Div(s, root)"
    net = assert_converts(
        f"g (float[2,3,4] x) => ({outputs}) {{ {body} }}", weights={"w": (4, 4), "root": np.float32(root)}
    )
    assert op_counts(net)["MUL"] == products


@pytest.mark.parametrize(("classes", "lookups"), [([0, 1, 2, 3], 1), ([0, 1, 3, 2], 0)])
def test_a_one_hot_product_is_a_lookup(classes, lookups):
    text = "g (int32[5,1] x) => (y) { e = Equal(x, classes) h = Cast<to=1>(e) y = MatMul(h, w) }"
    weights = {"classes": np.int32(classes), "w": (4, 3)}
    assert op_counts(assert_converts(text, {"x": [[0], [3], [-1], [4], [2]]}, weights=weights))["GatherV2"] == lookups


def test_transposes_cancel():
    text = "g (float[N,3,4] x) => (y) { a = Transpose<perm=[1,2,0]>(x) t = Transpose<perm=[2,0,1]>(a) y = Neg(t) }"
    assert [op.type for op in assert_converts(text).ops] == ["Input", "UnaryOp"]


def test_shape_arithmetic_disappears_where_the_target_can_be_written_down():
    body = """s = Shape(x) n = Gather(s, zero) u = Unsqueeze(n, front) t = Concat<axis=0>(u, rest) y = Reshape(x, t)"""
    constants = "int64 zero = {0}, int64[1] front = {0}, int64[1] rest = {-1}"
    net = assert_converts(f"g (float[N,3,4] x) => (y) <{constants}> {{ {body} }}", {"N": 2}, {"N": 5})
    assert [op.type for op in net.ops] == ["Input", "Reshape"]


def test_one_mask_is_searched_once():
    text = "g (float[N,2] x) => (y) { a = NonZero(x) c = NonZero(x) y = Add(a, c) }"
    assert op_counts(assert_converts(text))["Where"] == 1


@pytest.mark.parametrize(("like", "fills"), [("x", 0), ("z", 1)])
def test_a_filled_tensor_is_built_only_if_it_decides_the_shape(like, fills):
    body = f"s = Shape({like}) f = ConstantOfShape<value=float[1]{{2}}>(s) y = Sub(f, x)"
    net = assert_converts(f"g (float[N,1] x, float[M,3] z) => (y) {{ {body} }}")
    assert op_counts(net)["BroadcastTo"] == fills
