"""Only rounding is excused. Each wrong file comes from a slightly different model, or is made without a guard."""

from unittest import mock

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.convert import convert_model
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.pipeline import Pipeline
from tests.converter.verify.models import REAL, as_foreign, rewrite
from tests.converter.verify.test_verdicts import FILTERS, W, against, excuses, floats
from tests.support import model_of

FAILS, IS_A_TIE = ("fail", {None}), ("pass", {"near-tie"})


def outcome(report):
    return report.status, excuses(report)


def giving_y(body, in_branch):
    """The nodes of `body`, whose result is named %s, in the main graph or in both branches of an If on `on`."""
    branches = f"then_branch = t () => (a) {{ {body % 'a'} }}, else_branch = e () => (b) {{ {body % 'b'} }}"
    return f"y = If <{branches}> (on)" if in_branch else body % "y"


def judge(folder, body, x, ours, theirs):
    """Verify `body` on the input `x`, against a file in which `theirs` replace some of the constants `ours`."""
    text = f"g (float[n] x) => (y) {{ {body} }}"
    return outcome(against(folder, text, floats(**ours), changed=floats(**theirs), inputs={"x": np.float32(x)}))


@pytest.mark.parametrize("last", ["Cast <to = 1>", "Cast <to = 7>", "Round"])
def test_float32_for_doubles_is_not_rounding(tmp_path, last):
    text = f"""g (float[64] x) => (y) {{
        d = Cast <to = 11> (x) squares = Mul (d, d) a = ReduceMean (squares) m = ReduceMean (d)
        b = Mul (m, m) v = Sub (a, b) y = {last} (v)
    }}"""
    inputs = {"x": np.random.default_rng(0).uniform(29_999, 30_001, 64).astype(np.float32)}
    report = against(tmp_path, text, other=text.replace("to = 11", "to = 1"), inputs=inputs)
    assert outcome(report) == FAILS


@pytest.mark.parametrize(
    "step",
    [
        "%s = Cast <to = 1> (v)",
        "c = Greater (x, m) f = Cast <to = 1> (c) %s = Mul (v, f)",
        "r = Reshape (v, form) %s = MaxPool <kernel_shape = [1]> (r)",
        "%s, at = TopK (v, two)",
    ],
)
@pytest.mark.parametrize("branch", [False, True])
def test_a_step_that_flips_nothing_excuses_nothing(tmp_path, step, branch):
    """The error hides beside the large element until the division brings it out."""
    body = "s = Add (x, k) " + giving_y(f"v = Div (s, x) {step}", branch)
    weights = floats(k=[1e-7, 0.1], m=-1) | {"form": np.int64([1, 1, 2]), "two": np.int64([2])}
    inputs = {"x": np.float32([1e-7, 1]), "on": np.array(True)}
    text = f"g (float[2] x, bool on) => (y) {{ {body} }}"
    assert outcome(against(tmp_path, text, weights, changed=floats(k=[3e-7, 0.1]), inputs=inputs)) == FAILS


def test_a_tie_does_not_excuse_a_magnified_error_beside_it(tmp_path):
    body = "s = Add (x, k) r = Round (s) q = Div (s, x) y = Add (r, q)"
    x, ours = [0.25, 1e-7], {"k": [0.2499998, 1e-7]}
    assert judge(tmp_path, body, x, ours, {"k": [0.2500002, 1e-7]}) == IS_A_TIE
    assert judge(tmp_path, body, x, ours, {"k": [0.2500002, 3e-7]}) == FAILS


@pytest.mark.parametrize(
    "last",
    ["y = Sqrt (s)", "y = Log (s)", "r = Sqrt (s) y = IsNaN (r)", "r = Sqrt (s) y = Less (r, one)", "y = Div (one, p)"],
)
def test_nan_or_infinity_on_one_side_is_not_rounding(tmp_path, last):
    body = f"m = Mul (x, k) s = Sub (m, c) p = Relu (s) {last}"
    assert judge(tmp_path, body, [1.1, 2], {"k": 1.3000002, "c": 1.43, "one": 1}, {"k": 1.2999998}) == FAILS


@pytest.mark.parametrize("branch", [False, True])
@pytest.mark.parametrize("last", ["Identity (count)", "ConstantOfShape (count)"])
def test_a_cast_of_a_size_is_no_tie(tmp_path, branch, last):
    body = f"n = Shape (x) f = Cast <to = 1> (n) s = Mul (f, k) count = Cast <to = 7> (s) %s = {last}"
    text = f"g (float[n] x, bool on) => (y) {{ {giving_y(body, branch)} }}"
    inputs = {"x": np.ones(10, np.float32), "on": np.array(True)}
    assert outcome(against(tmp_path, text, floats(k=0.7000001), changed=floats(k=0.6999999), inputs=inputs)) == FAILS


@pytest.mark.parametrize(
    ("step", "x", "ours", "theirs"),
    [
        ("Round (s)", [1e6, 0.1, 0.1], [0.1, 0.2, 0.2], [0.1, 0.6, 0.2]),
        ("ArgMax (s)", [1e-9, 1e-9], [1e-9, 3e-9], [3e-9, 1e-9]),
        ("Sign (s)", [1e-9, 1e-9], [1e-9, 1e-9], [-3e-9, 1e-9]),
    ],
)
def test_operands_that_are_far_apart_for_their_size_are_at_no_tie(tmp_path, step, x, ours, theirs):
    assert judge(tmp_path, f"s = Add (x, k) y = {step}", x, {"k": ours}, {"k": theirs}) == FAILS


def test_a_tie_at_zero_between_large_terms_is_rounding(tmp_path):
    body = "m = Mul (x, k) s = Sub (m, c) y = Greater (s, zero)"
    assert judge(tmp_path, body, [1.1], {"k": 1.3000002, "c": 1.43, "zero": 0}, {"k": 1.2999998}) == IS_A_TIE


@pytest.mark.parametrize(("count", "expected"), [(2, FAILS), (5000, IS_A_TIE)])
def test_a_tie_on_an_exact_value_is_rounding_only_as_often_as_chance_has_it(tmp_path, count, expected):
    x = np.r_[10, np.full(count, 13)]
    assert judge(tmp_path, "d = Div (x, k) y = Floor (d)", x, {"k": 10}, {"k": 10.000002}) == expected


def test_an_integer_that_is_off_is_not_rounding(tmp_path):
    text = "g (int32[1] x) => (y) { s = Add (x, k) f = Cast <to = 1> (s) d = Div (f, m) y = Floor (d) }"
    weights, inputs = {"k": np.int32(0), "m": np.float32(1_000_001)}, {"x": np.int32([1_000_000])}
    assert outcome(against(tmp_path, text, weights, changed={"k": np.int32(2)}, inputs=inputs)) == FAILS


def test_rounded_weights_excuse_no_output_that_they_do_not_reach(tmp_path):
    text = "g (float[8,64] x) => (y, z) { y = MatMul (x, w) s = Min (x, k) a = Mul (s, m) z = Sin (a) }"
    weights, options = floats(w=W, k=8.1, m=1000), {"convert": {"weight_bits": 8}, "runs": 2}
    report = against(tmp_path, text, weights, changed=floats(k=8.1001), **options)
    assert "lossy" not in excuses(report)


@pytest.mark.parametrize("function", ["Tanh", "Sigmoid", "Erf"])
def test_pixels_from_a_function_that_saturates_pass(tmp_path, function):
    body = f"t = {function} (x) a = Add (t, one) s = Mul (a, k) y = Cast <to = 2> (s)"
    inputs = {"x": np.random.default_rng(0).uniform(-20, 20, 50_000).astype(np.float32)}
    text = f"g (float[n] x) => (y) {{ {body} }}"
    assert against(tmp_path, text, floats(one=1, k=127.5), inputs=inputs, mnn_engine="mnn").ok


def with_winograd(folder, body, x, foreign=False, **weights):
    """Verify a file in which nothing keeps the runtime from Winograd's kernels, or skip if they miss nothing here."""
    onnx.save(model_of(f"g (float[1,32,24,24] x) => (y) {{ {body} }}", 21, floats(**weights)), folder / "m.onnx")
    convert_model(folder / "m.onnx", folder / "m.mnn", Options(), pipeline=Pipeline(frozenset({"winograd"})))
    if foreign:
        rewrite(folder / "m.mnn", lambda net: as_foreign(net, rename=("c", "a", "s")))
    with mock.patch("onnx2mnn.converter.verify.weights.VERSION"):  # this release would write wider kernels
        report = onnx2mnn.verify(folder / "m.onnx", folder / "m.mnn", inputs={"x": np.float32(x)}, **REAL)
    if not excuses(report):
        pytest.skip("the runtime's kernels for this CPU are within the tolerance")
    return outcome(report)


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("quiet", [0, 1e-5])
@pytest.mark.parametrize(
    "last",
    [
        "y = Sqrt (c)",
        "y = Sqrt (s)",
        "y = Log (s)",
        "y = Reciprocal (s)",
        "y = Pow (s, power)",
        "y = Div (c, s)",
        "y = LpNormalization <axis = 1> (s)",
        "r = Sqrt (s) y = Greater (r, bar)",
    ],
)
def test_winograd_explains_no_magnified_miss(tmp_path, last, quiet, foreign):
    x = np.random.default_rng(0).normal(0, 1, (1, 32, 24, 24)) * np.where(np.arange(24) < 11, 1, quiet)
    body = f"q = Mul (x, x) c = Conv (q, w) a = Abs (c) s = Add (a, tiny) {last}"
    assert with_winograd(tmp_path, body, x, foreign, w=np.abs(FILTERS), tiny=1e-12, power=0.25, bar=1e-3) == FAILS


def test_winograd_explains_no_miss_as_large_as_the_output(tmp_path):
    x = np.random.default_rng(0).normal(0, 1, (1, 32, 24, 24))
    assert with_winograd(tmp_path, "c = Conv (x, w) m = Mul (c, k) y = Sin (m)", x, w=FILTERS, k=1000) == FAILS


@pytest.mark.parametrize("last", ["y = Sigmoid (c)", "p = Sigmoid (c) y = Greater (p, half)"])
def test_a_mask_from_large_logits_keeps_its_excuse(tmp_path, last):
    x = np.random.default_rng(0).normal(0, 30, (1, 32, 24, 24))
    assert with_winograd(tmp_path, f"c = Conv (x, w) {last}", x, w=FILTERS, half=0.5)[0] == "pass"


def test_winograds_noise_where_every_term_is_zero_is_at_no_tie(tmp_path):
    x = np.random.default_rng(0).normal(0, 1, (1, 32, 24, 24)) * (np.arange(24) < 11)
    assert with_winograd(tmp_path, "c = Conv (x, w) y = Greater (c, tiny)", x, w=FILTERS, tiny=1e-12) == FAILS


@pytest.mark.parametrize(
    "last", ["y = Div (c, three)", "y = LayerNormalization (c, one)", "y = MaxPool <kernel_shape = [2, 2]> (c)"]
)
def test_winograd_explains_a_miss_that_is_only_passed_on(tmp_path, last):
    x = np.random.default_rng(0).normal(0, 1, (1, 32, 24, 24))
    found = with_winograd(
        tmp_path, f"c = Conv <pads = [1, 1, 1, 1]> (x, w) {last}", x, w=FILTERS, three=3, one=[1] * 24
    )
    assert found == ("pass", {"winograd"})


def make_quantised_chain(gain=1.0, is_fused=False):
    """Quantised layers with float biases, which ONNX Runtime rounds to integers when it fuses a layer."""
    random, body = np.random.default_rng(0), "q0 = QuantizeLinear(x, step, middle) "
    tensors = {"step": np.float32(0.09), "middle": np.uint8(128), "zero": np.int8(0)}
    for n in range(24):
        tensors[f"k{n}"] = np.rint(np.linalg.qr(random.normal(size=(64, 64)))[0] * 120).astype("i1")[..., None, None]
        tensors |= {
            f"s{n}": np.float32((gain if n == 23 else 1) / 120),
            f"b{n}": random.normal(0, 0.1, 64).astype("f4"),
        }
        if is_fused:
            tensors[f"b{n}"] = np.rint(tensors[f"b{n}"] * (120 / 0.09)) * np.float32(0.09 / 120)
        body += f"""x{n} = DequantizeLinear(q{n}, step, middle) w{n} = DequantizeLinear(k{n}, s{n}, zero)
            c{n} = Conv(x{n}, w{n}, b{n}) q{n + 1} = QuantizeLinear(c{n}, step, middle) """
    text = f"g (float[1,64,16,16] x) => (float[1,64,16,16] y) {{ {body} y = DequantizeLinear(q24, step, middle) }}"
    return model_of(text, weights=tensors)


@pytest.mark.parametrize(("gain", "status"), [(1, "pass"), (2, "fail")])
def test_a_quantised_model_may_differ_as_onnx_runtime_does_from_itself(gain, status, tmp_path):
    path = onnx2mnn.convert(make_quantised_chain(gain, is_fused=True), tmp_path / "m.mnn").path
    rewrite(path, as_foreign)  # or its rounded biases would be found
    report = onnx2mnn.verify(make_quantised_chain(), path, runs=1, **REAL)
    assert report.status == status
    assert ("spread" in excuses(report)) == (status == "pass")
