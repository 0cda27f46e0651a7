"""A NaN or an infinity in an input never comes out as a plausible number."""

import numpy as np
import pytest

from onnx2mnn.schema.file import read_model
from tests.harness.runtime import run_on_runtime
from tests.support import assert_close, assert_converts, convert_text, feeds_for, model_of, op_counts, run_onnxruntime

INF, NAN = np.inf, np.nan
SPECIAL = [NAN, INF, -INF, 0.5, -2, 0, 3e38, -3e38] * 2 + [NAN, INF, -INF]
WEIGHTS = {
    "w": (4, 4),
    "k": (4, 4, 3, 3),
    "lstm": (1, 12, 4),
    "recurrence": (1, 12, 3),
    "rows": np.int64([-1, 4]),
    "heads": np.int64([0, 0, 2, 2]),
    "last": np.int64([-1]),
    "zero": np.float32(0),
    "six": np.float32(6),
    "yes": np.bool_(True),
}
UNARY = """Relu LeakyRelu Elu Selu Sigmoid Tanh HardSigmoid HardSwish Softplus Softsign Abs Neg Sign Exp Log Sqrt
    Reciprocal Floor Ceil Round Erf Gelu Mish Sin Atan Softmax LogSoftmax ReduceSum ReduceMean ReduceL1"""


@pytest.mark.parametrize(
    "body", [*(f"y = {op}(x)" for op in UNARY.split()), "y = Clip(x, zero, six)", "y = Max(x, six)"]
)
def test_a_model_without_layers_is_exact(body):
    x = [value for value in SPECIAL if abs(value) != 3e38]
    assert_converts(f"g (float[N] x) => (y) {{ {body} }}", {"x": x}, {"x": [1, -INF]}, weights=WEIGHTS)


def spoilt(shape, at, value):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    x[at] = value
    return x


@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize(
    ("declared", "body"),
    [
        ("3,4", "a = MatMul(x, w) r = Relu(a) b = MatMul(r, w) y = Sigmoid(b)"),
        ("N,4,H,W", "a = Conv(x, k) r = Relu(a) p = GlobalMaxPool(r) f = Flatten(p) y = Gemm(f, w)"),
        ("N,T,4", "f = Reshape(x, rows) a = MatMul(f, w) t = Tanh(a) s = Shape(x) y = Reshape(t, s)"),
        (
            "N,T,4",
            """a = MatMul(x, w) h = Reshape(a, heads) q = Transpose<perm=[0,2,1,3]>(h) t = Transpose<perm=[0,2,3,1]>(h)
            s = MatMul(q, t) p = Softmax(s) y = MatMul(p, q)""",
        ),
        (
            "N,T,4",
            """t = Transpose<perm=[1,0,2]>(x) all, h = LSTM<hidden_size=3>(t, lstm, recurrence)
            y = Transpose<perm=[1,0,2]>(h)""",
        ),
        (
            "N,4",
            """n = Shape<end=1>(x) y = Loop(n, yes, x) <body = b (int64 i, bool c, float[N,4] s) => (bool d, t) {
                d = Identity(c) m = MatMul(s, w) t = Tanh(m) }>""",
        ),
        (
            "N,4",
            """a = MatMul(x, w) n = Size(x) c = Cast<to=9>(n)
            y = If(c) <then_branch = p () => (u) { m = MatMul(a, w) u = Relu(m) },
                       else_branch = q () => (v) { v = Neg(x) }>""",
        ),
    ],
)
def test_the_faulty_sample_is_nan_and_the_others_are_right(declared, body, value, tmp_path):
    text = f"g (float[{declared}] x) => (y) {{ {body} }}"
    shape = [{"N": 3, "T": 5, "H": 6, "W": 6}.get(size) or int(size) for size in declared.split(",")]
    x = spoilt(shape, (1, *[2] * (len(shape) - 1)), value)
    (want,) = run_onnxruntime(model_of(text, weights=WEIGHTS), [{"x": x}])
    (got,) = run_on_runtime(convert_text(text, tmp_path, weights=WEIGHTS), [{"x": x}])
    assert_close(got["y"][::2], want["y"][::2])
    assert np.isnan(got["y"][1]).any() and (np.isnan(got["y"][1]) | np.isclose(got["y"][1], want["y"][1], 1e-3)).all()


def test_samples_that_a_model_mixes_are_all_spoilt():
    text = "g (float[3,4] x) => (y) { a = MatMul(x, w) t = Transpose(a) m = MatMul(t, a) y = Sigmoid(m) }"
    assert_converts(text, {"x": spoilt((3, 4), (1, 2), NAN)}, weights=WEIGHTS)


def test_an_output_that_the_faulty_input_does_not_reach_is_right():
    text = "g (float[2,4] x, float[2,4] z) => (p, q) { p = MatMul(x, w) q = MatMul(z, w) }"
    assert_converts(text, {"x": spoilt((2, 4), (0, 0), NAN)}, weights=WEIGHTS)


@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize(
    "body",
    [
        "c = Conv<pads=[1,1,1,1]>(x, k) y = IsNaN(c)",
        "c = Conv(x, k) y = IsInf(c)",
        "c = Conv(x, k) r = Relu(c) d = ConvTranspose(r, k) n = IsNaN(d) y = Where(n, six, zero)",
        "t = Transpose<perm=[0,1,3,2]>(x) m = MatMul(x, t) y = IsNaN(m)",
        "n = IsNaN(x) i = IsInf(x) bad = Or(n, i) clean = Where(bad, zero, x) y = Conv(clean, k)",
    ],
)
def test_a_model_that_tests_for_them_is_exact(body, value):
    x = spoilt((2, 4, 8, 8), (0, 1, 1, 2), value)
    assert_converts(f"g (float[2,4,8,8] x) => (y) {{ {body} }}", {"x": x}, weights=WEIGHTS)


ATTENTION = """g (float[2,3,4] x, float[2,1,3] mask) => (y) { q = MatMul(x, w) t = Transpose<perm=[0,2,1]>(q)
    s = MatMul(q, t) m = Add(s, mask) p = Softmax(m) y = MatMul(p, q) }"""


@pytest.mark.parametrize("value", [-INF, -3e38, NAN, INF])
def test_a_mask_may_hold_minus_infinity_and_nothing_else(value):
    net = assert_converts(ATTENTION, {"mask": [[[0, 0, 0]], [[0, value, 0]]]}, weights=WEIGHTS)
    assert not op_counts(net)["Select"]


def test_a_nan_that_a_division_makes_is_not_lost_either():
    text = "g (float[2,4] x) => (y) { n = ReduceL2(x, last) u = Div(x, n) a = MatMul(u, w) y = Sigmoid(a) }"
    assert_converts(text, {"x": [[0, 0, 0, 0], [1, 2, 3, 4]]}, weights=WEIGHTS)


def test_only_the_ops_before_the_first_layer_pay():
    text = "g (float[2,4] x) => (y) { a = MatMul(x, w) t = Tanh(a) s = Add(t, x) r = Tanh(s) y = MatMul(r, w) }"
    model = model_of(text, weights=WEIGHTS)
    assert not op_counts(assert_converts(model, feeds_for(model, {})))["Select"]


@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize("activation", ["Relu(t)", "Sigmoid(t)", "Tanh(t)", "Clip(t, zero, six)"])
def test_a_bounded_value_is_tested_before_the_activation_that_a_layer_reads(activation, value):
    text = f"g (float[3,4] x) => (y) {{ b = Tanh(x) t = Mul(b, six) r = {activation} y = MatMul(r, w) }}"
    assert op_counts(assert_converts(text, {"x": spoilt((3, 4), (1, 2), value)}, weights=WEIGHTS))["Select"] == 1


@pytest.mark.parametrize(("first", "shared"), [("Neg", "t"), ("Tanh", "r")])
@pytest.mark.parametrize("value", [NAN, INF])
def test_an_activation_keeps_nan_if_it_may_hide_an_infinity_or_has_another_reader(first, shared, value):
    text = f"g (float[3,4] x) => (y, z) {{ t = {first}(x) r = Relu(t) a = MatMul(r, w) y = Tanh(a) z = Neg({shared}) }}"
    assert_converts(text, {"x": spoilt((3, 4), (1, 2), value)}, weights=WEIGHTS)


def test_what_is_picked_by_the_argmax_of_a_nan_is_nan(tmp_path):
    text = "g (float[2,4] x) => (y) { i = ArgMax<axis=1, keepdims=0>(x) y = Gather(w, i) }"
    model, feeds = model_of(text, weights=WEIGHTS), {"x": np.float32([[0, -INF, 3, 1], [1, NAN, 0, 2]])}
    (got,), (want,) = run_on_runtime(convert_text(model, tmp_path), [feeds]), run_onnxruntime(model, [feeds])
    assert_close(got["y"][0], want["y"][0])
    assert np.isnan(got["y"][1]).all()


@pytest.mark.parametrize("body", ["p = Softmax(x) y = MatMul(p, z)", "s = Add(x, z) y = Relu(s)"])
def test_a_sum_with_a_fused_relu_keeps_nan(body):
    x = np.float32([[-INF, -INF], [NAN, 1]])
    assert_converts(f"g (float[2,2] x, float[2,2] z) => (y) {{ {body} }}", {"x": x})


def test_the_softmax_of_the_maximum_of_nothing_is_nan():
    text = """g (int64[1] start) => (y) <int64[1] stop = {2}, int64[1] first = {0}> {
        s = Slice(w, start, stop, first) m = ReduceMax<keepdims=0>(s, first) y = Softmax(m) }"""
    assert_converts(text, {"start": [2]}, {"start": [0]}, weights=WEIGHTS)


@pytest.mark.parametrize("last", ["y = ArgMax<axis=1, keepdims=0>(a)", "y = Less(a, zero)"])
def test_a_label_of_the_faulty_sample_is_marked(last, tmp_path):
    text, x = f"g (float[N,4] x) => (y) {{ a = MatMul(x, w) {last} }}", spoilt((3, 4), (1, 2), NAN)
    (want,) = run_onnxruntime(model_of(text, weights=WEIGHTS), [{"x": x}])
    (got,) = run_on_runtime(convert_text(text, tmp_path, weights=WEIGHTS), [{"x": x}])
    assert (got["y"][::2] == want["y"][::2]).all() and (got["y"][1] == -(2**31)).all()


def test_only_the_integers_of_a_loop_that_follow_from_the_faulty_sample_are_marked(tmp_path):
    text = """g (float[N,4] x, int64 n) => (steps, labels) { a = MatMul(x, w)
        steps, labels = Loop<body = b (int64 i, bool c) => (bool go, int64 step, int64[?] label) {
            go = Identity(c) step = Identity(i) label = ArgMax<axis=1, keepdims=0>(a) }>(n, yes) }"""
    feeds = {"x": spoilt((3, 4), (1, 2), NAN), "n": np.int64(2)}
    (got,) = run_on_runtime(convert_text(text, tmp_path, weights=WEIGHTS), [feeds])
    assert got["steps"].tolist() == [0, 1] and (got["labels"][:, 1] == -(2**31)).all()


_LABEL = "a = MatMul(x, w) label = ArgMax<axis=1, keepdims=0>(a)"
_BRANCH = f"""If(c) <then_branch = t () => (int64[?] label) {{ {_LABEL} }},
    else_branch = e () => (int64[?] same) {{ same = Identity(first) }}>"""
_HEAD = "b (int64 i, bool going, int64[?] old) => (bool go, int64[?] new"


@pytest.mark.parametrize(
    "body",
    [
        f"y = {_BRANCH}",
        "y = "
        + _BRANCH.replace(
            "label = ArgMax<axis=1, keepdims=0>(a)", "at = ArgMax<axis=1, keepdims=0>(a) label = Add(at, one)"
        ),
        f"labels = {_BRANCH} y = Gather(w, labels)",
        f"y = Loop(n, yes, first) <body = {_HEAD}) {{ go = Identity(going) {_LABEL} new = Add(old, label) }}>",
        f"y = Loop(n, yes, first) <body = {_HEAD}) {{ go = Identity(going) z = {_BRANCH} new = Add(old, z) }}>",
        f"""final, stack = Loop(n, yes, first) <body = {_HEAD}, int64[?] row) {{
            go = Identity(going) {_LABEL} new = Identity(label) row = Identity(old) }}>
            y = Gather(stack, one)""",
    ],
    ids=["branch", "never-zero", "floats-after", "carried", "branch-in-loop", "next-iteration"],
)
def test_a_label_from_a_layer_in_a_subgraph_is_marked(body, tmp_path):
    text = f"g (float[N,4] x, int64[N] first, bool c, int64 n) => (y) {{ {body} }}"
    weights = WEIGHTS | {"one": np.int64(1)}
    faulty = {"x": spoilt((3, 4), (1, 2), NAN), "first": np.int64([0, 1, 2]), "c": np.array(True), "n": np.array(2)}
    valid = [faulty | {"x": spoilt((3, 4), 0, 1)}, *([faulty | {"c": np.array(False)}] if "If" in body else [])]
    want = run_onnxruntime(model_of(text, weights=weights), [faulty, *valid])
    got = run_on_runtime(convert_text(text, tmp_path, weights=weights), [faulty, *valid])
    for result, expected in zip(got[1:], want[1:]):
        assert_close(result["y"], expected["y"])
    assert_close(got[0]["y"][::2], want[0]["y"][::2])
    assert (np.isnan(got[0]["y"][1]) | (got[0]["y"][1] == -(2**31))).all()


def test_the_count_of_a_loop_that_a_faulty_sample_ends_is_marked(tmp_path):
    text = """g (float[1,4] x, int64 n) => (y) <int64 start = {0}, int64 one = {1}> {
        y = Loop(n, yes, start) <body = b (int64 i, bool c, int64 old) => (bool go, int64 new) {
            a = MatMul(x, w) top = ReduceMax<keepdims=0>(a) go = Less(top, six) new = Add(old, one) }> }"""
    calls = [{"x": spoilt((1, 4), (0, 2), value), "n": np.int64(3)} for value in (0, NAN)]
    got = run_on_runtime(convert_text(text, tmp_path, weights=WEIGHTS), calls)
    assert [result["y"] for result in got] == [3, -(2**31)]


@pytest.mark.parametrize("function", ["Exp", "Cosh", "Sinh"])
def test_an_overflow_between_two_layers_is_not_lost(function, tmp_path):
    text = f"g (float[N,4] x) => (y) {{ a = MatMul(x, w) e = {function}(a) b = MatMul(e, w) y = Softmax(b) }}"
    weights, x = {"w": np.float32(np.eye(4) + 0.125)}, np.float32([[1, 0, -1, 0], [100, 0, 0, 0]])
    (want,) = run_onnxruntime(model_of(text, weights=weights), [{"x": x}])
    (got,) = run_on_runtime(convert_text(text, tmp_path, weights=weights), [{"x": x}])
    assert np.isnan(want["y"][1]).all()
    assert_close(got["y"], want["y"])


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
def test_an_infinity_does_not_tie_with_the_most_extreme_float(name):
    extreme = np.finfo(np.float32).max
    x = [[-INF, -extreme, -INF], [INF, INF, extreme], [0, 1e-45, -1e-45], [-INF] * 3]
    assert_converts(f"g (float[N,3] x) => (y) {{ y = {name}<axis=1>(x) }}", {"x": x})


def test_an_input_that_is_declared_empty_beside_an_unknown_size_is_not_tested():
    assert_converts("g (float[0,2,K] a, float[0,K,3] b) => (y) { y = MatMul(a, b) }", {"K": 2})


def test_the_maximum_of_nothing_spoils_the_layer_after_it(tmp_path):
    text = "g (float[4,N] x) => (y) { a = MatMul(w, x) m = ReduceMax<keepdims=0>(a, last) y = MatMul(m, w) }"
    (got,) = run_on_runtime(convert_text(text, tmp_path, weights=WEIGHTS), [{"x": np.zeros((4, 0), np.float32)}])
    assert np.isnan(got["y"]).all()


def test_an_input_that_is_declared_empty_needs_no_test():
    assert_converts("g (float[0,2,1] x, float[N,1,M] z) => (y) { y = MatMul(x, z) }", {"N": 0, "M": 1})


@pytest.mark.parametrize("last", ["Sigmoid", "Relu"])
@pytest.mark.parametrize(
    "body",
    [
        'n = Gelu<approximate="tanh">(m)',
        "n = Gelu(m)",
        "n = HardSwish(m)",
        "n = Mish(m)",
        "n = Softsign(m)",
        "s = Sigmoid(m) n = Mul(m, s)",
        "n = Sin(m)",
        "n = Mul(m, zero)",
        "p = Neg(m) n = Add(m, p)",
        "p = Abs(m) n = Div(m, p)",
        "p = Neg(m) both = Concat<axis=1>(m, p) n = ReduceSum(both, last)",
    ],
)
def test_a_nan_that_comes_of_the_models_own_infinity_is_kept(body, last):
    text = (
        f"g (float[2,4] x, bool[2,1] hide) => (y) {{ a = MatMul(x, w) m = Where(hide, mask, a) {body} y = {last}(n) }}"
    )
    feeds = {"x": np.ones((2, 4), np.float32), "hide": [[True], [False]]}
    assert_converts(text, feeds, weights=WEIGHTS | {"mask": np.float32(-INF)})


HIDDEN = {"hide": np.bool_([[[0, 1, 0], [1, 1, 1], [0, 0, 1]], [[0, 0, 0], [0, 1, 1], [1, 0, 0]]])}
MASK_WEIGHTS = WEIGHTS | {"mask": np.float32(-INF), "first": np.int64([0]), "second": np.int64([1])}


def attend_with_hidden_row(masking, rest):
    return f"""g (float[N,T,4] x, bool[N,T,T] hide) => (y) {{ q = MatMul(x, w) t = Transpose<perm=[0,2,1]>(q)
        s = MatMul(q, t) {masking} p = Softmax(m) {rest} }}"""


@pytest.mark.parametrize("masking", ["m = Where(hide, mask, s)", "h = Where(hide, mask, zero) m = Add(s, h)"])
@pytest.mark.parametrize(
    "rest",
    [
        "y = MatMul(p, q)",
        "n = IsNaN(p) y = Cast<to=1>(n)",
        "a = MatMul(p, q) b = MatMul(a, w) y = Tanh(b)",
        "z = Where(hide, zero, p) y = MatMul(z, q)",
        "a = MatMul(p, q) b = MatMul(a, w) all = ReduceMin(hide, last) z = Where(all, zero, b) y = MatMul(z, w)",
        "a = MatMul(p, q) b = MatMul(a, w) z = Gather<axis=1>(b, first) y = MatMul(z, w)",
        "a = MatMul(p, q) b = MatMul(a, w) z = Gather<axis=1>(b, second) y = MatMul(z, w)",
        "a = MatMul(p, q) z, z1, z2 = Split<axis=1,num_outputs=3>(a) y = MatMul(z, w)",
        "a = MatMul(p, q) z = Slice(a, second, last, second) b = MatMul(z, w) y = Gather(b, second)",
    ],
)
def test_a_row_that_a_mask_hides_wholly_is_nan_unless_the_model_discards_it(masking, rest):
    feeds = HIDDEN | {"x": spoilt((2, 3, 4), 0, 0.5)}
    assert_converts(attend_with_hidden_row(masking, rest), feeds, weights=MASK_WEIGHTS, opset=20)


def test_a_hidden_row_is_discarded_from_a_tensor_of_fixed_shape():
    rest = "a = MatMul(p, q) z, z1, z2 = Split<axis=1,num_outputs=3>(a) y = MatMul(z, w)"
    text = attend_with_hidden_row("m = Where(hide, mask, s)", rest).replace("N,T,4", "2,3,4").replace("N,T,T", "2,3,3")
    assert_converts(text, HIDDEN | {"x": spoilt((2, 3, 4), 0, 0.5)}, weights=MASK_WEIGHTS, opset=20)


def test_a_row_that_an_input_hides_wholly_is_nan():
    assert_converts(ATTENTION, {"mask": [[[0, 0, -INF]], [[-INF] * 3]]}, weights=WEIGHTS)


def test_attention_to_no_keys_hides_no_row():
    text = "g (bool[K] hide, float[K,4] v) => (y) { m = Where(hide, mask, zero) p = Softmax(m) y = MatMul(p, v) }"
    assert_converts(text, {"K": 2, "hide": [True, False]}, {"K": 0}, weights=MASK_WEIGHTS)


def test_weights_that_are_masked_again_need_no_test(tmp_path):
    text = attend_with_hidden_row("m = Where(hide, mask, s)", "z = Where(hide, zero, p) y = MatMul(z, q)")
    counts = op_counts(read_model(convert_text(text, tmp_path, weights=MASK_WEIGHTS)).net)
    assert counts["SUM"] == 2  # those of the two checks of the input


@pytest.mark.parametrize("last", ["y = Gather<axis=1>(o2, first)", "y = Slice(o2, second, last, second)"])
@pytest.mark.parametrize("hide", [HIDDEN["hide"], HIDDEN["hide"][:1], HIDDEN["hide"][::-1, 1:2]])
def test_a_hidden_row_spreads_through_the_layers_of_its_own_sample(hide, last):
    layer = """q{n} = MatMul({x}, w) t{n} = Transpose<perm=[0,2,1]>(q{n}) s{n} = MatMul(q{n}, t{n})
        a{n} = Add(s{n}, bias) p{n} = Softmax(a{n}) o{n} = MatMul(p{n}, q{n}) """
    layers = "".join(layer.format(n=n, x=f"o{n - 1}" if n else "x") for n in range(3))
    text = f"g (float[N,T,4] x, bool[A,B,C] hide) => (y) {{ bias = Where(hide, mask, zero) {layers} {last} }}"
    assert_converts(text, {"x": spoilt((2, 3, 4), 0, 0.5) / 8, "hide": hide}, weights=MASK_WEIGHTS)


@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize("declared", ["3,4,33,67", "N,4,H,W"])
@pytest.mark.parametrize("at", [(1, 0, 0, 0), (1, 3, 32, 66)])
def test_a_large_image_is_tested_by_a_product(declared, at, value, tmp_path):
    text = f"g (float[{declared}] x) => (y) {{ a = Conv(x, k) r = Relu(a) y = GlobalMaxPool(r) }}"
    path = convert_text(text, tmp_path, weights=WEIGHTS)
    faulty, huge = run_on_runtime(path, [{"x": spoilt((3, 4, 33, 67), at, v)} for v in (value, 1e30)])
    assert op_counts(read_model(path).net)["MatMul"] == 1
    assert np.isnan(faulty["y"]).mean((1, 2, 3)).tolist() == [0, 1, 0] and np.isfinite(huge["y"]).all()


@pytest.mark.parametrize("declared", ["N,200,L", "200,L"])
def test_rows_of_no_length_are_finite_and_leave_the_test_working(declared, tmp_path):
    text = f"g (float[{declared}] x) => (y) {{ p = MatMul(tall, x) r = Relu(p) y = ReduceSum<keepdims=0>(r, last) }}"
    path, outer = convert_text(text, tmp_path, weights=WEIGHTS | {"tall": (3, 200)}), (2, 200)[-declared.count(",") :]
    calls = [{"x": np.full((*outer, size), value, np.float32)} for size, value in [(0, 0), (5, NAN), (0, 0), (5, 0)]]
    assert op_counts(read_model(path).net)["MatMul"] > 1
    for got, want in zip(run_on_runtime(path, calls), [0, NAN, 0, 0]):
        np.testing.assert_array_equal(got["y"], want)
