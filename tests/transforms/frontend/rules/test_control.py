"""If, Loop, Scan, sequences and optionals."""

import numpy as np
import pytest

from tests.support import assert_converts, assert_refused, op_counts

CONSTANTS = {
    **{name: np.int64(n) for n, name in enumerate(["zero", "one", "two", "three"])},
    "forever": np.int64(2**63 - 1),
    "many": np.int64(100),
    "yes": np.True_,
    "first": np.array([0]),
    "ten": np.float32(10),
    "none": np.zeros((0, 2), np.float32),
}
BOTH = {"flag": True}, {"flag": False, "N": 2}, {"flag": True, "N": 1}
TRIPS = {"n": 3}, {"n": 0}, {"n": 1, "N": 1}, {"n": 4, "N": 2}


def converts(text, *runs, **options):
    return op_counts(assert_converts(text, *runs, weights=CONSTANTS, **options))


def test_branches_may_differ_in_rank_and_return_what_they_capture():
    text = """g (float[N,2] x, bool flag) => (y, same, again) {
        r, same, again = If (flag) <
            then_branch = a () => (p, q, r) { p = Unsqueeze (x, first)  q = Identity (x)  r = Identity (x) },
            else_branch = z () => (p, q, r) { p = Neg (x)  q = Identity (ten)  r = Identity (p) }>
        y = Mul (r, ten) }"""
    assert converts(text, *BOTH)["If"] == 1


def test_a_known_condition_leaves_one_branch_and_ignores_the_other():
    text = """g (float[N,2] x) => (y) { rank = Shape (x)  n = Size (rank)  c = Equal (n, two)
        y = If (c) <then_branch = a () => (r) { r = Neg (x) },
                    else_branch = z () => (r) { r = Transpose <perm = [2,1,0]> (x) }> }"""
    assert not converts(text, onnxruntime_fails="It checks the shapes of the branch that never runs.")["If"]


def test_packed_tensors_cross_the_edges_of_subgraphs():
    text = """g (float[1,3,N,4] x, int64 n) => (y, rows) { a = Conv (x, w)
        z, rows = Loop (n, yes, a) <body = g (int64 i, bool c, float[1,3,?,4] s) => (bool c, t, float[1,3,?,4] u) {
            u = Conv (s, w)  t = Add (u, a) }>
        y = Conv (z, w) }"""
    assert_converts(text, {"n": 2}, {"n": 1, "N": 5}, weights={"w": (3, 3, 1, 1), "yes": np.True_})


@pytest.mark.parametrize(("trips", "loops"), [("three", 0), ("many", 1), ("n", 1)])
def test_only_short_constant_loops_are_unrolled(trips, loops):
    text = f"""g (float[N] x, int64 n) => (y) {{
        y = Loop ({trips}, "", x) <body = g (int64 i, bool c, float[?] s) => (bool d, t) {{
            d = Identity (c)  f = Cast <to = 1> (i)  t = Add (s, f) }}> }}"""
    assert converts(text, *TRIPS)["While"] == loops


@pytest.mark.parametrize("trips", ['""', "forever", "three"])
def test_a_condition_that_depends_on_data_ends_the_loop(trips):
    text = f"""g (float x) => (y, rows) {{
        y, rows = Loop ({trips}, yes, x) <body = g (int64 i, bool c, float s) => (bool d, float t, int64 row) {{
            t = Add (s, s)  d = Less (t, ten)  row = Identity (i) }}> }}"""
    converts(text, {"x": 0.1}, {"x": 20}, {"x": 3})


def test_carried_values_change_shape_and_rank_and_trade_places():
    text = """g (float[N,2] x, float[3] z, int64 n) => (grown, deep, p, q) {
        grown, deep, p, q = Loop (n, yes, none, x, x, z) <
            body = g (int64 i, bool c, s, t, a, b) => (bool c, u, v, b, a) {
            u = Concat <axis = 0> (s, x)  v = Unsqueeze (t, first) }> }"""
    converts(text, *TRIPS)


def test_the_iteration_number_survives_a_branch_that_returns_it():
    text = """g (int64 n, bool flag) => (before, rows) {
        last, before, rows = Loop (n, yes, many, many) <
            body = g (int64 i, bool c, int64 a, int64 b) => (c, r, a, int64 r) {
            r = If (flag) <then_branch = a () => (i) {}, else_branch = z () => (a) {}> }> }"""
    converts(
        text,
        *(run | {"flag": True} for run in TRIPS),
        onnxruntime_fails="It lets no branch return an outer value directly.",
    )


def test_the_body_decides_whether_the_iteration_number_is_a_vector():
    text = """g (int64 n) => (y) {
        y = Loop (n, yes) <body = g (int64[1] i, bool c) => (bool d, int64[2] r) {
            d = Identity (c)  r = Concat <axis = 0> (i, i) }> }"""
    converts(text, *TRIPS)


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_scan_of_opset_8_has_a_batch(lengths):
    text = f"""g (float[N,2] start, float[N,3,2] x, int64[N] lengths) => (end, y) {{
        end, y = Scan ({lengths}, start, x) <num_scan_inputs = 1, directions = [1],
            body = g (float[2] s, float[2] e) => (float[2] t, float[2] u) {{ t = Add (s, e)  u = Neg (t) }}> }}"""
    assert_converts(text, {"lengths": [3, 1, 2]}, {"N": 1, "lengths": [2]}, opset=8)


def test_a_sequence_of_known_length_needs_no_control_flow():
    text = """g (float[N,3] x, int64 n) => (y, z) { s = SplitToSequence <axis = 1, keepdims = 0> (x)
        t = Loop (two, yes, s) <body = g (int64 i, bool c, seq(float[?]) a) => (bool d, seq(float[?]) r) {
            d = Identity (c)  e = SequenceAt (a, i)  r = SequenceInsert (a, e) }>
        y = ConcatFromSequence <axis = -1, new_axis = 1> (t)  z = SequenceAt (t, n) }"""
    assert not converts(text, *TRIPS)["While"]


@pytest.mark.parametrize("join", ["axis = 0", "axis = 1", "axis = 1, new_axis = 1"])
def test_a_loop_fills_an_empty_sequence(join):
    text = f"""g (float[N,2] x, int64 n) => (y, count) {{ empty = SequenceEmpty ()
        s = Loop (n, yes, empty) <body = g (int64 i, bool c, seq(float[?,2]) a) => (bool d, seq(float[?,2]) r) {{
            d = Identity (c)  f = Cast <to = 1> (i)  e = Add (x, f)  r = SequenceInsert (a, e) }}>
        y = ConcatFromSequence <{join}> (s)  count = SequenceLength (s) }}"""
    converts(text, {"n": 3}, {"n": 1, "N": 1}, {"n": 2, "N": 0})


def test_a_body_may_read_the_sequence_that_it_fills():
    text = """g (float[N,2] x, int64 n) => (y) { empty = SequenceEmpty ()
        s = Loop (n, yes, empty) <body = g (int64 i, bool c, seq(float[?,2]) a) => (bool c, seq(float[?,2]) r) {
            later = Greater (i, zero)
            e = If (later) <then_branch = a () => (r) { k = Sub (i, one)  p = SequenceAt (a, k)
                                                      r = Einsum <equation = "ij,ij->ij"> (p, x) },
                            else_branch = z () => (r) { r = Neg (x) }>
            r = SequenceInsert (a, e) }>
        y = ConcatFromSequence <axis = 1> (s) }"""
    converts(text, {"n": 3}, {"n": 1, "N": 1})


def test_a_sequence_may_mix_ranks():
    text = """g (float[N,2] x, int64 n) => (y) {
        v = ReduceSum <keepdims = 0> (x, first)  s = SequenceConstruct (x, ten, v, none, x)  y = SequenceAt (s, n) }"""
    converts(text, *TRIPS, {"n": -3})


def test_a_dynamic_axis_is_split_into_slices():
    text = """g (int64[2,N,M] x, int64 n) => (y, z, count) { s = SplitToSequence <axis = 1, keepdims = 0> (x)
        t = SequenceMap (s, n) <body = g (int64[2,?] e, int64 k) => (int64[2,?] r) { r = Add (e, k) }>
        y = SequenceAt (s, n)  z = ConcatFromSequence <axis = 0, new_axis = 1> (t)  count = SequenceLength (s) }"""
    converts(text, {"n": 2}, {"n": -1, "N": 1, "M": 4})


def test_a_branch_chooses_whether_an_optional_has_an_element():
    text = """g (float[N,2] x, bool flag) => (has, y) {
        o = If (flag) <then_branch = a () => (r) { r = Optional (x) },
                       else_branch = z () => (r) { r = Optional <type: type_proto = float[]> () }>
        has = OptionalHasElement (o)
        y = If (has) <then_branch = a () => (r) { e = OptionalGetElement (o)  r = Transpose (e) },
                      else_branch = z () => (r) { r = Neg (x) }> }"""
    converts(text, *BOTH)


def test_a_loop_fills_an_optional():
    text = """g (float[N,2] x, int64 n) => (y) { start = Optional <type: type_proto = float[?,2]> ()
        o = Loop (n, yes, start) <body = g (int64 i, bool c, a) => (bool c, r) { has = OptionalHasElement (a)
            e = If (has) <then_branch = a () => (r) { p = OptionalGetElement (a)  r = Add (p, x) },
                          else_branch = z () => (r) { r = Neg (x) }>
            r = Optional (e) }>
        y = OptionalGetElement (o) }"""
    converts(text, {"n": 3}, {"n": 1, "N": 1})


@pytest.mark.parametrize(
    "nodes",
    [
        "s = SequenceConstruct (x)  y = SequenceAt (s, two)",
        "s = SequenceConstruct (x, two)  y = SequenceAt (s, zero)",
        "s = SequenceEmpty ()  y = ConcatFromSequence <axis = 0> (s)",
        "s = SplitToSequence (x, zero)  y = SequenceLength (s)",
        "s = SplitToSequence (x, ten)  y = SequenceLength (s)",
        "o = Optional (x)  y = SequenceLength (o)",
        "o = Optional <type: type_proto = float[2]> ()  y = OptionalGetElement (o)",
        "y = If (flag) <then_branch = a () => (x) {}, else_branch = z () => (x, x) {}>",
        "y = If (flag) <then_branch = a () => (x) {}, else_branch = z () => (r) { r = SequenceEmpty () }>",
        "y = Loop (two, flag, x) <body = g (i, c, s) => (c) {}>",
        "y = Loop (two, flag, x) <body = g (i) => (i) {}>",
        "y = Loop (two, flag, x) <body = g (i, c, s) => (c, i) {}>",
        "y = Scan (x) <num_scan_inputs = 2, body = g (e) => (e) {}>",
        "y = Scan (x) <num_scan_inputs = 1, scan_input_axes = [3], body = g (e) => (e) {}>",
    ],
)
def test_invalid_nodes_are_refused(nodes):
    assert_refused(f"g (float[2] x, bool flag) => (y) {{ {nodes} }}", weights=CONSTANTS)


@pytest.mark.parametrize("view", ["v = Unsqueeze (x, first)", "s = Squeeze (x)  t = Neg (s)  v = Unsqueeze (t, first)"])
def test_a_view_survives_shrinking_to_one_element(view):
    """Sizes change from one iteration or call to the next, and the runtime patches some ops instead of redoing them."""
    converts(f"g (float[N] x) => (y) {{ {view}  y = Concat <axis = 0> (v, v) }}", {"N": 3}, {"N": 1})


def test_a_value_of_unknown_rank_is_split_and_multiplied():
    text = """g (float[N,4] x, bool flag) => (y, z) {
        r = If (flag) <then_branch = a () => (r) { r = Unsqueeze (x, first) },
                       else_branch = z () => (r) { r = ReduceSum <keepdims = 0> (x, first) }>
        p = Unsqueeze (r, first)  z, rest = Split <axis = 0> (p, parts)  y = MatMul (r, m) }"""
    assert_converts(text, *BOTH, weights=CONSTANTS | {"m": (4, 3), "parts": [1, 0]})


@pytest.mark.parametrize("trips", ["one", "n"])
def test_deeply_nested_loops_that_change_shapes_convert(trips):
    body = "r20 = Concat <axis = 0> (s20, x)"
    for d in reversed(range(20)):
        graph = f"g (int64 i{d}, bool c{d}, s{d + 1}) => (c{d}, r{d + 1}) {{ {body} }}"
        body = f"r{d} = Loop ({trips}, yes, s{d}) <body = {graph}>"
    converts(f"g (float[2] x, int64 n) => (r0) {{ s0 = Neg (x) {body} }}", {"n": 1}, {"n": 0})


_SQUEEZING = "a () => (r) { r = Squeeze(x, axes) }"
_NEGATING = "b () => (s) { s = Neg(x) }"


@pytest.mark.parametrize(
    ("then", "otherwise", "taken"), [(_SQUEEZING, _NEGATING, False), (_NEGATING, _SQUEEZING, True)]
)
def test_a_branch_that_cannot_run_is_left_out(then, otherwise, taken):
    text = f"g (float[n,4] x, bool c) => (y) {{ y = If(c) <then_branch = {then}, else_branch = {otherwise}> }}"
    why = "It checks the shapes of the branch that never runs."
    net = assert_converts(text, {"c": taken}, weights={"axes": [1]}, onnxruntime_fails=why)
    assert not net.subgraphs


def test_an_if_of_which_no_branch_can_run_is_refused():
    text = f"g (float[2,4] x, bool c) => (y) {{ y = If(c) <then_branch = {_SQUEEZING}, else_branch = {_SQUEEZING}> }}"
    assert_refused(text, "must have size 1", weights={"axes": [0]})


def test_an_unsupported_branch_is_not_left_out():
    unknown = "a () => (r) { r = com.microsoft.Unheard(x) }"
    text = f"g (float[2] x, bool c) => (y) {{ y = If(c) <then_branch = {unknown}, else_branch = {_NEGATING}> }}"
    assert_refused(text, "no transform")
