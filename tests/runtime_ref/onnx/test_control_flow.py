import itertools

import numpy as np
import pytest

from tests.runtime_ref.onnx.differential import Dice
from tests.runtime_ref.onnx.text_models import assert_agrees

X = Dice("control").floats(3, 3)


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_loop_with_a_nested_branch_captures_and_scan_outputs(trips):
    assert_agrees(
        """g (float[3,3] x, int64 n) => (float[3,3] y, float[?,3,3] rows)
            <float w = {2}, int64 two = {2}, bool go = {1}> {
            far = Neg (x)
            y, rows = Loop (n, go, x) <
                body = b (int64 i, bool c, float[3,3] s) => (bool d, float[3,3] t, float[3,3] row) {
                d = Identity (c)
                early = Less (i, two)
                t = If (early) <
                    then_branch = p () => (float[3,3] u) { u = Mul (s, w) },
                    else_branch = q () => (float[3,3] v) <float own = {3}> { v = Sum (s, far, own) }>
                row = Abs (s)
            }>
        }""",
        x=X,
        n=np.array(trips),
    )


def test_loop_ends_on_its_condition():
    assert_agrees(
        """g (float x) => (float y, int64[?] steps) <float limit = {100}, bool go = {1}> {
            y, steps = Loop ("", go, x) <body = b (int64 i, bool c, float s) => (bool d, float t, int64 j) {
                t = Add (s, s)
                d = Less (t, limit)
                j = Identity (i)
            }>
        }""",
        x=np.array(1.5, np.float32),
    )


SCAN_BODY = "body = b (float[3] s, float[3] e) => (float[3] t, float[3] row) { t = Add (s, e) row = Neg (t) }"


@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)))
def test_scan_axes_and_directions(flags):
    names = "input_axes", "input_directions", "output_axes", "output_directions"
    attributes = ", ".join(f"scan_{name} = [{flag}]" for name, flag in zip(names, flags))
    node = f"y, rows = Scan (z, x) <num_scan_inputs = 1, {attributes}, {SCAN_BODY}>"
    assert_agrees(f"g (float[3] z, float[3,3] x) => (float[3] y, float[3,3] rows) {{ {node} }}", z=X[0], x=X)


@pytest.mark.parametrize("direction", [0, 1])
def test_scan_at_opset_8_has_a_batch_axis_and_lengths(direction):
    assert_agrees(
        f"""g (int64[2] n, float[2,3] z, float[2,3,3] x) => (float[2,3] y, float[2,3,3] rows) {{
            y, rows = Scan (n, z, x) <num_scan_inputs = 1, directions = [{direction}], {SCAN_BODY}>
        }}""",
        opset=8,
        n=np.array([3, 2]),
        z=X[:2],
        x=np.stack([X, -X]),
    )


@pytest.mark.parametrize("split", ["<axis = 1, keepdims = 0> (x)", "(x)", "(x, two)", "<axis = -1> (x, sizes)"])
def test_sequences(split):
    assert_agrees(
        f"""g (float[3,3] x) => (seq(float) parts, seq(float) mapped, int64 n, float[] joined)
            <int64 two = {{2}}, int64 back = {{-1}}, int64[2] sizes = {{1, 2}}> {{
            parts = SplitToSequence {split}
            last = SequenceAt (parts, back)
            longer = SequenceInsert (parts, x, back)
            shorter = SequenceErase (longer)
            n = SequenceLength (shorter)
            mapped = SequenceMap (shorter, shorter) <
                body = b (float[] e, float[] f) => (float[] h) {{ h = Mul (e, f) }}>
            nothing = SequenceEmpty ()
            one = SequenceInsert (nothing, last)
            joined = ConcatFromSequence <axis = -1, new_axis = 1> (one)
        }}""",
        x=X,
    )


def test_optionals():
    assert_agrees(
        """g (float[3,3] x) => (float[3,3] y, bool full, bool empty) {
            some = Optional (x)
            none = Optional <type = float[3]> ()
            y = OptionalGetElement (some)
            full = OptionalHasElement (some)
            empty = OptionalHasElement (none)
        }""",
        x=X,
    )


def test_functions_take_attributes_defaults_and_absent_inputs():
    assert_agrees(
        """g (float[3,3] x) => (float[3,3] y, float[3,3] z) <float top = {0.1}> {
            y = local.Outer <slope = 0.5> (x, top)
            z = local.Outer (x)
        }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Outer <slope: float = 0.25> (a, high) => (c) {
            b = local.Inner <rate: float = @slope> (a)
            c = Clip (b, "", high)
        }
        <domain: "local", opset_import: ["": 18]>
        Inner <rate, unset> (a) => (c) {
            b = LeakyRelu <alpha: float = @rate> (a)
            c = Elu <alpha: float = @unset> (b)
        }""",
        x=X,
    )
