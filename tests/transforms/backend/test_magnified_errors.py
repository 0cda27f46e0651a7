"""A kernel's tiny error is guarded where a later op magnifies it, and is left alone where nothing can tell."""

import numpy as np
import pytest

from onnx2mnn.schema.modules import module_numbers
from tests.harness.runtime import run_on_runtime
from tests.support import assert_converts, convert_text, op_counts

LOWEST = np.finfo(np.float32).min
RNG = np.random.default_rng(0)
CONSTANTS = {"lowest": LOWEST, "tiny": np.float32(1e-12), "channels": [1], "last": [-1]}


def half_blank(*shape):
    return RNG.normal(size=shape) * (np.arange(shape[-1]) < shape[-1] // 2 - 1)


@pytest.mark.parametrize(
    "body",
    [
        "z = Add(x, mask) p = Softmax(z) logp = LogSoftmax(z) t = Mul(p, logp) y = ReduceSum(t, last)",
        "z = Where(keep, x, lowest) p = Softmax(z) t = Mul(p, z) y = ReduceSum(t, last)",
        "z = Add(x, mask) e = Exp(z) y = Mul(e, z)",
        "z = Add(x, mask) gate = Sigmoid(z) y = Mul(z, gate)",
        "z = Where(keep, x, lowest) gate = Sigmoid(z) y = Mul(z, gate)",
    ],
)
def test_a_masked_weight_meets_the_lowest_float(body):
    text = f"g (float[2,16] x, float[16] mask, bool[16] keep) => (y) {{ {body} }}"
    assert_converts(text, {"mask": [0, LOWEST, 0, 0] * 4, "keep": [1, 0, 1, 1] * 4}, weights=CONSTANTS)


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(x, x) energy = Conv(s, positive) safe = Add(energy, tiny) y = Sqrt(safe)",
        "s = Mul(x, x) energy = Conv(s, positive) safe = Add(energy, tiny) y = Log(safe)",
        """up = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)
        length = ReduceL2(up, channels) safe = Max(length, tiny) y = Div(up, safe)""",
    ],
    ids=["root", "logarithm", "unit vectors"],
)
def test_a_convolution_gives_0_where_every_term_is_0(body):
    text = f"g (float[1,16,24,24] image) => (y) {{ x = Conv(image, mix) {body} }}"
    weights = {"mix": (16, 16, 1, 1), "w": (16, 16, 4, 4), "positive": RNG.random((16, 16, 3, 3), np.float32)}
    assert_converts(text, {"image": half_blank(1, 16, 24, 24)}, weights=CONSTANTS | weights)


def test_edge_filters_on_an_image_with_an_offset():
    sobel = np.float32(RNG.normal(size=(16, 16, 1, 1)) * [[1, 0, -1], [2, 0, -2], [1, 0, -1]])
    text = "g (float[1,16,24,24] x) => (y) { c = Conv(x, sobel) y = Conv(c, mix) }"
    weights = {"sobel": sobel, "mix": (4, 16, 1, 1)}
    assert_converts(text, {"x": RNG.uniform(999, 1001, (1, 16, 24, 24))}, weights=weights)


@pytest.mark.parametrize("shape", [(1, 16000), (3, 768)])
def test_the_norm_of_a_flat_row_is_0(shape, tmp_path):
    text = f"g (float[N,{shape[1]}] x) => (y) {{ y = LayerNormalization(x, gamma) }}"
    path = convert_text(text, tmp_path, weights={"gamma": shape[1:]})
    (outputs,) = run_on_runtime(path, [{"x": np.full(shape, np.log(1e-10), np.float32)}])
    np.testing.assert_array_equal(outputs["y"], np.zeros(shape))


@pytest.mark.parametrize("op", ["Tanh", "Elu"])
@pytest.mark.parametrize("body", ["y = Div(t, x)", "a = Abs(t) y = Log(a)", "y = Sign(t)"])
def test_digits_near_0(op, body, tmp_path):
    x = np.float32(np.geomspace(1e-9, 3, 64) * [[1], [-1]])
    t = np.tanh(np.float64(x)) if op == "Tanh" else np.where(x < 0, np.expm1(np.float64(x)), x)
    want = t / x if "Div" in body else np.log(abs(t)) if "Log" in body else np.sign(t)
    path = convert_text(f"g (float[2,64] x) => (y) {{ t = {op}(x) {body} }}", tmp_path)
    np.testing.assert_allclose(run_on_runtime(path, [{"x": x}])[0]["y"], want, 1e-4, 1e-4)


@pytest.mark.parametrize("length", ["V", 262144])
def test_a_long_softmax_keeps_its_small_terms(length, tmp_path):
    x = np.r_[17.0, np.zeros(262143)][None]
    path = convert_text(f"g (float[1,{length}] x) => (y) {{ y = Softmax(x) }}", tmp_path)
    np.testing.assert_allclose(run_on_runtime(path, [{"x": x}])[0]["y"], np.exp(x) / np.exp(x).sum(), 2e-4)


@pytest.mark.parametrize("node", ["MaxPool<kernel_shape=[2], strides=[2]>", "GlobalMaxPool"])
def test_a_maximum_has_no_floor(node):
    x = [[[3, 1, -1e9, -2e9], [-3e7, -2e7, LOWEST, LOWEST], [-1e30] * 4]]
    assert_converts(f"g (float[1,3,4] x) => (y) {{ y = {node}(x) }}", {"x": x}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("first", "divisor", "x"),
    [("Log", np.log(10), [10, 100, 1000, 70]), ("Sigmoid", 0.1, [0, 1, 2, 3]), ("Abs", 41, [41, 82, 164, 7])],
)
def test_a_quotient_that_is_floored(first, divisor, x):
    text = f"g (float[4] x) => (y) {{ a = {first}(x) q = Div(a, divisor) y = Floor(q) }}"
    assert op_counts(assert_converts(text, {"x": x}, weights={"divisor": np.float32(divisor)}))["REALDIV"] == 1


def test_winograds_method_is_left_between_layers():
    text = """g (float[1,16,12,12] x) => (y) {
        a = Conv(x, mix) r = Relu(a) [middle] b = Conv(r, w) s = Relu(b) y = Conv(s, mix) }"""
    net = assert_converts(text, weights={"mix": (16, 16, 1, 1), "w": (16, 16, 3, 3)})
    kernels = [(op.main.geometry.kernel_y, op.main.geometry.kernel_x) for op in net.ops if op.type == "Convolution"]
    assert kernels == [(1, 1), (3, 3), (1, 1)]


@pytest.mark.parametrize(
    ("body", "kernel"),
    [
        ("y = Tanh(m)", "TANH"),
        ("t = Tanh(m) p = Add(t, two) y = Log(p)", "TANH"),
        ("y = LayerNormalization(m, gamma)", "LayerNorm"),
        ("t = Transpose<perm=[0,2,1]>(m) s = MatMul(m, t) p = Softmax(s) y = MatMul(p, m)", "Softmax"),
        ("gate = Sigmoid(m) y = Mul(m, gate)", "SILU"),
        ("r = Relu(m) y = MaxPool<kernel_shape=[2]>(r)", "Pooling"),
        ("s = Sigmoid(m) y = Div(s, three)", "MUL"),
    ],
)
def test_no_guard_is_paid_where_nothing_can_tell(body, kernel):
    weights = {"w": (8, 8), "gamma": (8,), "two": np.float32(2), "three": np.float32(3)}
    counts = op_counts(assert_converts(f"g (float[1,T,8] x) => (y) {{ m = MatMul(x, w) {body} }}", weights=weights))
    assert counts[kernel] == 1 and not counts.keys() & {"Select", "SUB", "REALDIV", "Reduction"}, counts


@pytest.mark.parametrize("body", ["c = Conv(x, edges) y = HardSigmoid(c)", "c = Conv(x, edges) y = Mul(c, tenth)"])
def test_an_edge_filter_still_cancels_an_offset_when_a_factor_follows_it(body):
    edges = np.tile(np.float32([[0, -1, 0], [-1, 4, -1], [0, -1, 0]]), (4, 16, 1, 1))
    x = 40000 + RNG.integers(-2, 3, (1, 16, 6, 6)) / 8
    weights = {"edges": edges, "tenth": np.float32(0.1)}
    assert_converts(f"g (float[1,16,6,6] x) => (y) {{ {body} }}", {"x": x}, weights=weights)


def test_norms_of_rows_whose_length_comes_from_data_do_not_split_the_model():
    def count_modules(norms):
        body = "".join(f"x{n + 1} = LayerNormalization(x{n}, one) " for n in range(norms))
        text = f"""g (float[2,1] v, int64 n) => (x{norms})
            <float one = {{1}}, int64 zero = {{0}}, int64 step = {{3}}> {{
            r = Range(zero, n, step) f = Cast<to=1>(r) x0 = Mul(v, f) {body} }}"""
        net = assert_converts(text, {"n": 20}, {"n": 0}, {"n": 7}, onnxruntime_fails="it rejects an empty row")
        return len(set(module_numbers(net.ops)))

    assert count_modules(4) == count_modules(1)
