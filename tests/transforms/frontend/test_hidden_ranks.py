"""What PyTorch's exporters write, where a rank, a count or the meaning of a size is known only at run time."""

import numpy as np
import pytest

from tests.harness.child import ChildFailed
from tests.harness.runtime import run_on_runtime
from tests.support import assert_converts, assert_runs_close, convert_text, feeds_for, model_of, run_onnxruntime

SQUEEZED = """g (float[B,5,4] x) => (y) <int64[1] first = {0}, int64[1] one = {1}, int64[1] two = {2}> {
    batch = Shape<end=1>(x) single = Equal(batch, one)
    h = If(single) <then_branch = t () => (a) { a = Squeeze(x, first) }, else_branch = e () => (b) { b = Identity(x) }>
    BODY }"""
WEIGHTS = {"w": (4, 3), "gamma": (4,)}


def assert_gives_no_result(path, x):
    """The call fails without a crash, or its output is NaN."""
    try:
        (outputs,) = run_on_runtime(path, [{"x": x}], timeout=5)
    except ChildFailed as failure:
        assert "no outputs" in str(failure)
    else:
        assert outputs["y"].size and np.isnan(outputs["y"]).all()


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(h, w)",
        "t = Transpose<perm=[0,2,1]>(x) y = MatMul(h, t)",
        "y = Transpose(h)",
        "r = Relu(h) y = NonZero(r)",
        "at = ArgMax<axis=-1>(h) y = GatherElements<axis=-1>(h, at)",
        "y = Softmax<axis=0>(h)",
        "y = LayerNormalization(h, gamma)",
        "y, at = TopK(h, two)",
        "u = Unsqueeze(h, first) m = ReduceMax<keepdims=0>(u, one) y = Transpose(m)",
    ],
)
def test_a_squeeze_of_a_dynamic_axis(body):
    assert_converts(SQUEEZED.replace("BODY", body), {"B": 1}, {"B": 2}, {"B": 1}, weights=WEIGHTS)


def test_a_squeeze_of_every_axis_of_size_1():
    text = "g (float[A,B,4] x) => (y) { h = Squeeze(x) m = MatMul(h, w) y = Transpose(m) }"
    assert_converts(text, *({"A": a, "B": b} for a in (1, 2) for b in (1, 3)), weights=WEIGHTS)


@pytest.mark.parametrize(
    ("body", "valid", "invalid"),
    [
        ("y = Transpose<perm=[1,0]>(h)", 1, 2),
        ("y = Transpose<perm=[0,2,1]>(h)", 2, 1),
        ("y = Slice(h, one, two, two)", 2, 1),
    ],
)
def test_a_rank_at_which_the_node_is_not_valid_gives_no_result(body, valid, invalid, tmp_path):
    text = SQUEEZED.replace("BODY", body)
    assert_converts(text, {"B": valid})
    assert_gives_no_result(convert_text(text, tmp_path), np.ones((invalid, 5, 4), np.float32))


def test_one_rank_of_several_is_not_valid(tmp_path):
    text = "g (float[A,B,4] x) => (y) { h = Squeeze(x) at = ArgMax<axis=1>(h) y = GatherElements<axis=1>(h, at) }"
    assert_converts(text, {"A": 1, "B": 3}, {"A": 2, "B": 3})
    assert_gives_no_result(convert_text(text, tmp_path), np.ones((1, 1, 4), np.float32))


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean", "ReduceMax"])
def test_bags_that_are_sliced_by_slices_of_their_offsets(reduction, tmp_path):
    text = """g (int64[N] ids, int64[B] offsets) => (y) <int64[1] first = {0}, int64[1] one = {1}, bool yes = {1}> {
        count = Shape(ids) edges = Concat<axis=0>(offsets, count) bags = Size(offsets) rows = Gather(table, ids)
        y = Loop(bags, yes) <body = b (int64 n, bool go) => (bool on, float[4] row) {
            on = Identity(go) i = Unsqueeze(n, first) j = Add(i, one) k = Add(j, one)
            start = Slice(edges, i, j) end = Slice(edges, j, k) bag = Slice(rows, start, end)
            row = REDUCE<keepdims=0>(bag, first) }> }""".replace("REDUCE", reduction)
    runs = {"ids": [1, 2, 4, 5, 9], "offsets": [0, 2, 2, 4]}, {"ids": [7, 3], "offsets": [0]}
    model = model_of(text, weights={"table": (10, 4)})
    data_sets = [feeds_for(model, given) for given in runs]
    results = run_on_runtime(convert_text(model, tmp_path), data_sets)
    assert_runs_close(results, run_onnxruntime(model, data_sets), "MNN runtime")


def test_a_slice_of_as_many_axes_as_its_bounds_have_entries():
    text = """g (float[4,5,6] x, int64[K] starts, int64[K] ends, int64[K] steps) => (y) {
        y = Slice(x, starts, ends, , steps) }"""
    bounds = {"starts": [1, -1, 0], "ends": [3, 0, 99], "steps": [1, -2, 4]}
    assert_converts(text, *({name: entries[:count] for name, entries in bounds.items()} for count in (1, 3, 2)))


@pytest.mark.parametrize(("bits", "signed", "unsigned"), [(8, 3, 2), (32, 6, 12), (64, 7, 13)])
def test_a_signed_shift_that_is_spelled_with_an_unsigned_mask(bits, signed, unsigned):
    text = f"""g (int{bits}[6] x) => (y)
        <uint{bits} four = {{4}}, uint{bits} sign = {{{15 << bits - 4}}}, int{bits} zero = {{0}}> {{
        word = Cast<to={unsigned}>(x) moved = BitShift<direction="RIGHT">(word, four) filled = BitwiseOr(moved, sign)
        plain = Cast<to={signed}>(moved) extended = Cast<to={signed}>(filled)
        p = Cast<to=7>(plain) e = Cast<to=7>(extended) negative = Less(x, zero) y = Where(negative, e, p) }}"""
    top = 2 ** (min(bits, 32) - 1)
    assert_converts(text, {"x": [0, 37, -1, -77, -top, top - 1]})


@pytest.mark.parametrize(
    ("target", "lengths"),
    [
        ("target = Concat<axis=0>(k, rest)", (3, 0, 6)),
        ("target = Concat<axis=0>(rest, k)", (2, 0)),
        ("less = Add(k, rest) target = Concat<axis=0>(less, three)", (3, 0, 1)),
        ("half = Div(k, three) target = Concat<axis=0>(half, rest)", (9, 2)),
    ],
)
@pytest.mark.parametrize("declared", ["2,3", "A,B"])
def test_a_computed_size_that_is_0_or_minus_1(declared, target, lengths):
    text = f"""g (float[{declared}] x, float[K] e) => (y, size) <int64[1] rest = {{-1}}, int64[1] three = {{3}}> {{
        k = Shape(e) {target} y = Reshape(x, target) size = Shape(y) }}"""
    assert_converts(text, *({"A": 2, "B": 3, "K": k} for k in lengths))
