"""Inside a graph, int64, uint32 and uint64 are exact. A model pays for that only where an op can tell."""

import numpy as np
import pytest

from tests.support import assert_converts, assert_refused, op_counts

EXTREMES = [0, 1, -1, 2, -2, 65535, 65536, 2**31 - 1, -(2**31), -(2**31) + 1, 12345, -98765]
CODES = {"int64": 7, "uint32": 12, "uint64": 13}
NUMBERS = {"bits": np.uint64(32), "first": np.int64([0]), "last": np.int64([-1]), "zero": np.int64(0)}


def limbs(seed, shape=(8, 24)):
    """Words of every size, with the extremes among them."""
    rng = np.random.default_rng(seed)
    words = rng.integers(-(2**31), 2**31, shape) >> rng.integers(0, 32, shape)
    return np.where(rng.random(shape) < 0.4, rng.choice(EXTREMES, shape), words)


def assert_exact(body, dtype="int64", shape="8,24", constants=None, runs=2, **settings):
    """`body` makes `r` from the wide numbers `a` and `b`. Both words of `r` must be right."""
    joined = " ".join(
        f"""{x}1 = Cast<to=13>({x}h) {x}2 = BitShift<direction="LEFT">({x}1, bits) {x}3 = Cast<to=7>({x}2)
        {x}4 = Add({x}3, {x}l) {x} = Cast<to={CODES[dtype]}>({x}4)"""
        for x in "ab"
    )
    text = f"""g ({", ".join(f"int64[{shape}] {name}" for name in ("ah", "al", "bh", "bl"))}) => (low, high) {{
        {joined} {body} w = Cast<to=13>(r) low = Cast<to=6>(w) t = BitShift<direction="RIGHT">(w, bits)
        high = Cast<to=6>(t) }}"""
    weights = {name: np.asarray(x, dtype) for name, x in ({"one": 1, "none": 0} | (constants or {})).items()}
    feeds = [
        {
            name: limbs(4 * run + at) * (run % 2 or name[1] == "l" or name == "ah")
            for at, name in enumerate(("ah", "al", "bh", "bl"))
        }
        for run in range(runs)
    ]
    return assert_converts(text, *feeds, weights=NUMBERS | weights, **settings)


SAFE = "z = Equal(b, none) u = Cast<to={}>(z) d = Add(b, u)"


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(
    "body",
    [
        *(f"r = {op}(a, b)" for op in ("Add", "Sub", "Mul", "Min", "Max", "BitwiseAnd", "BitwiseOr", "BitwiseXor")),
        *(f"r = {op}(a, b)" for op in ("Less", "LessOrEqual", "Greater", "Equal")),
        *(f"{SAFE} r = {op}(a, d)" for op in ("Div", "Mod", "Mod<fmod=1>")),
        *(f"r = {op}(a)" for op in ("Abs", "Sign", "BitwiseNot", "Transpose")),
        "c = Concat<axis=0>(a, b) r = Gather(c, last)",
    ],
)
def test_elementwise_operators(body, dtype):
    assert_exact(body.format(CODES[dtype]), dtype)


@pytest.mark.parametrize("divisor", [3, -7, 997, 2**16, 131071, 1000000007, 2**32, 2**40 + 1, 2**61 - 1, -(2**62)])
@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_division_by_a_constant(op, divisor):
    assert_exact(f"r = {op}(a, k)", constants={"k": divisor})


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_shifts(direction, dtype):
    most = 8 * np.dtype(dtype).itemsize - 1
    shift = f'BitShift<direction="{direction}">'
    assert_exact(f"n = BitwiseAnd(b, most) r = {shift}(a, n)", dtype, constants={"most": most})
    assert_exact(f"r = {shift}(a, n)", dtype, constants={"n": np.resize([0, 1, 31, most, most - 9, 16], 24)})


@pytest.mark.parametrize("shape", ["8,24", "N,M"])
@pytest.mark.parametrize(
    "body",
    [
        "r = Neg(a)",
        "r = ReduceMax(a, last)",
        "r = ReduceMin<keepdims=0>(a)",
        "s = Mul(al, bl) q = Div(s, k) r = ReduceSum(q, first)",
        "s = Mul(al, k) r = ReduceMean<keepdims=0>(s)",
        "r = CumSum(a, zero)",
        "r = CumSum<exclusive=1, reverse=1>(a, zero)",
        "r = ArgMax<axis=1>(a)",
        "n = Constant<value_ints=[5]>() r, i = TopK(a, n)",
        "n = Constant<value_ints=[5]>() v, r = TopK<largest=0>(a, n)",
        "e = Transpose(b) r = MatMul(a, e)",
        "c = Less(al, bl) r = Where(c, a, b)",
        "f = Cast<to=1>(al) g = Mul(f, f) r = Cast<to=7>(g)",
        "s = Mul(al, k) f = Cast<to=11>(s) r = Cast<to=7>(f)",
    ],
)
def test_operators_along_an_axis_and_casts(body, shape):
    assert_exact(body, shape=shape, constants={"k": 1021})


def test_a_product_along_an_axis():
    text = "g (int64[2,5] x) => (y) <int64[1] last = {-1}> { p = ReduceProd(x, last) y = Cast<to=1>(p) }"
    assert_converts(text, {"x": [[1000, -999, 998, 997, 996], [1, 2, 3, 0, 5]]}, rtol=1e-6, atol=0)


def test_a_cast_to_float_keeps_its_digits():
    text = "g (int64[8,24] a, int64[8,24] b) => (y) { p = Mul(a, b) y = Cast<to=1>(p) }"
    assert_converts(text, {"a": limbs(0), "b": limbs(1)}, rtol=2e-7, atol=0)


def test_a_sum_of_more_terms_than_a_limb_can_take_at_once():
    text = "g (int64[N] x) => (y) <int64 k = {100003}> { s = ReduceSum<keepdims=0>(x) y = Div(s, k) }"
    assert_converts(text, {"x": [2**31 - 1] * 100_000}, {"x": [-(2**31)] * 70_000}, {"x": []})


def test_wide_numbers_pass_through_branches_and_loops():
    text = """g (int64[2] x, int64 n, bool c) => (y, z) <int64 k = {1000003}, int64 m = {997}, bool yes = {1}> {
        last, rows = Loop(n, yes, x) <
          body = b (int64 i, bool go, int64[2] h) => (bool on, int64[2] next, int64[2] row) {
            on = Identity(go) p = Mul(h, k) next = Add(p, i) row = Neg(p) }>
        picked = If(c) <then_branch = t () => (u) { u = Mul(last, last) }, else_branch = e () => (v) { v = Neg(x) }>
        y = Mod(picked, m) z = Mod(rows, m) }"""
    assert_converts(text, {"x": [7, -30000], "n": 5, "c": True}, {"x": [-(2**31), 1], "n": 1, "c": False})


def test_a_product_of_sizes_that_no_tensor_has():
    text = """g (float[N] x) => (y) <int64[1] rate = {16000}, int64[1] own = {22050}> {
        n = Shape(x) p = Mul(n, rate) y = Div(p, own) }"""
    assert_converts(text, {"N": 200_000}, {"N": 3})


@pytest.mark.parametrize(
    "text",
    [
        "(int64[4] a, int64[4] b, float[9] t) => (y) { p = Mul(a, b) i = Add(p, a) y = Gather(t, i) }",
        """(float[B,T,6] x) => (y) <int64 three = {3}, int64[1] a = {0}> {
            n = Size(x) q = Div(n, three) u = Unsqueeze(q, a) s = Constant<value_ints=[3]>()
            target = Concat<axis=0>(u, s) y = Reshape(x, target) }""",
    ],
)
def test_positions_and_sizes_stay_in_one_word(text):
    counts = op_counts(assert_converts(f"g {text}", {"a": [0, 1, 2, 1], "b": [1, 2, 3, 0]}))
    assert not counts["RIGHT_SHIFT"]


def test_a_constant_that_shows_an_input_to_be_too_wide_is_refused():
    text = "g (int64[2] t) => (y) <int64 k = {{{}}}> {{ y = Greater(t, k) }}"
    assert_refused(text.format(1_700_000_000_000), "input 't' is beyond int32")
    assert_converts(text.format(2**40))


def test_an_output_that_is_built_beyond_int32_is_refused():
    assert_refused("g (int64[2] x) => (y) <int64 k = {5000000000}> { y = Mul(x, k) }", "5000000000", "Mod")


def test_the_range_of_a_carried_value_settles_though_the_body_has_wider_bounds():
    text = """g (int32[4] x, int64 n) => (y) <uint32 k = {16777619}, bool yes = {1}> {
        u = Cast<to=12>(x) start = Mul(k, u)
        last = Loop(n, yes, start) <body = b (int64 i, bool go, uint32[?] h) => (on, next) {
            next = Sign(h) on = Identity(go) }>
        y = Cast<to=6>(last) }"""
    assert_converts(text, {"x": [0, 1, 300, 7], "n": 2}, {"x": [0, 1, 300, 7], "n": 0})
