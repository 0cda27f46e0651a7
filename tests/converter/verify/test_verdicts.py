"""A wrong file fails and a right one passes, on both kinds of engine."""

import itertools
import re

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.converter.verify.policy import Findings, decide_verdict
from onnx2mnn.runtime_ref.mnn.call import KERNELS
from tests import ROOT
from tests.converter.optimize.bit_widths.models import images, network
from tests.converter.verify.models import BUNDLED, REAL, alter_weight, as_foreign, converted, rewrite, stack
from tests.support import model_of

RNG = np.random.default_rng(0)
ROWS = "g (float[4,8] x) => (y) "
DENSE = "g (float[n,64] x) => (y) { z = Gemm (x, w, c) y = %s (z) }"
PIXELS = "g (float[1,32,48,48] x) => (y) { c = Conv <pads = [1, 1, 1, 1]> (x, w) [cut] y = Greater (c, k) }"
W, FILTERS = RNG.normal(0, 0.2, (64, 32)), RNG.normal(0, 0.06, (32, 32, 3, 3))


def floats(**weights):
    return {name: np.float32(value) for name, value in weights.items()}


def against(folder, text, weights=None, *, other=None, changed=None, convert=None, **options):
    """Verify the model `text` against the file of `other`, whose weights have been `changed`."""
    _, file = converted(folder, other or text, (weights or {}) | (changed or {}), **convert or {})
    return onnx2mnn.verify(model_of(text, weights=weights), file, **BUNDLED | options)


def excuses(report):
    return {check.excuse for check in report.checks if check.problem}


def test_the_verdict_is_the_table_of_the_manual():
    page = (ROOT / "docs" / "verify-reference.md").read_text("utf-8")
    lines = re.search(r"^\| Crash \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)[1].splitlines()
    rows = [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]
    for facts in itertools.product([False, True], repeat=6):
        crashed, missed, explained, strict, incomplete, compared = facts
        (row,) = (r for r in rows if all(cell in ("", "yes" if fact else "no") for cell, fact in zip(r, facts)))
        status = decide_verdict(Findings(crashed, missed, explained, incomplete, compared), strict)
        assert [status, str({"pass": 0, "fail": 1, "unverified": 3}[status])] == row[6:8], facts


@pytest.mark.parametrize(
    ("signature", "true", "other"),
    [
        ("float[4,8] x", "y = Clip (x, zero, six)", "y = Relu (x)"),
        ("float[4,8] x", "y = Min (x, far)", "y = Identity (x)"),
        ("float[4,8] x", "y = Greater (x, six)", "y = GreaterOrEqual (x, six)"),
        ("float[4,8] x", "y = Round (x)", "h = Add (x, half) y = Floor (h)"),
        ("int64[64] x", "y = Identity (x)", "y = Abs (x)"),
        (
            "float[2,8] x, int64[2,8] attention_mask",
            "m = Cast <to = 1> (attention_mask) y = Mul (x, m)",
            "y = Identity (x)",
        ),
        ("float[1,1,h,w] x", "y = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (x)", None),
    ],
)
def test_generated_inputs_find_what_plain_noise_misses(tmp_path, signature, true, other):
    text, weights = f"g ({signature}) => (y) {{ %s }}", floats(zero=0, half=0.5, six=6, far=1000)
    other = text % (other or true.replace("ceil_mode = 1", "ceil_mode = 0"))
    assert against(tmp_path, text % true, weights).ok
    assert against(tmp_path, text % true, weights, other=other).exit_status == 1


BRANCHES = """g (float[4] x, int64 mode) => (y) {
    c = %s
    [choose] y = If <then_branch = t () => (a) { a = Sin (x) }, else_branch = e () => (b) { b = Neg (x) }> (c)
}"""


@pytest.mark.parametrize("condition", ["Equal (mode, rare)", "Less (mode, low)"])
def test_each_branch_of_an_if_is_taken(tmp_path, condition):
    text, weights = BRANCHES % condition, {"rare": np.int64(4711), "low": np.int64(-900)}
    report = against(tmp_path, text, weights)
    assert (report.ok, report.unexercised) == (True, [])
    assert against(tmp_path, text, weights, other=text.replace("Sin", "Cos")).first_divergence.node == "choose"


def test_what_was_never_exercised_is_reported(tmp_path):
    report = against(tmp_path, BRANCHES % "Equal (mode, k)", {"k": np.int64(3)}, input_ranges={"mode": (1, 1)})
    assert report.ok
    assert report.unexercised == ["the then branch of choose", "the input mode, with any other value than 1"]
    assert "never exercised: the then branch of choose" in report.to_junit()


def test_a_probe_that_never_ends_is_not_run(tmp_path):
    text = """g (float x) => (y) {
        start = Abs (x)
        y = Loop <body = b (int64 i, bool c, float v) => (bool go, float w) { w = Add (v, v) go = Less (w, k) }> ("", on, start)
    }"""  # noqa: E501
    assert against(tmp_path, text, {"k": np.float32(9), "on": np.True_}, runs=24, **REAL).ok


def test_a_probe_that_makes_nan_inside_the_model_is_left_out(tmp_path):
    text = ROWS + "{ a = Add (x, two) [root] b = Sqrt (a) m = MatMul (b, w) c = Tanh (m) y = Less (c, cut) }"
    report = against(tmp_path, text, floats(two=2, cut=0.4, w=np.eye(8) * 0.3))
    assert report.ok
    assert any("left out" in note and "at root" in note for note in report.notes)


@pytest.mark.parametrize("options", [{}, {"rtol": 5e-4}, {"atol": 1e-5}, {"rel_l2": 1e-4}])
def test_a_stricter_tolerance_keeps_the_comparison_of_weights(tmp_path, options):
    idle = np.arange(32) == 0
    weights, changed = floats(w=W, c=idle * -1e5), floats(w=W * np.where(idle, 3, 1))
    assert against(tmp_path, DENSE % "Relu", weights, changed=changed, **options).first_divergence.kind == "weights"


@pytest.mark.parametrize("convert", [{"fp16": True}, {"weight_bits": 8}, {"weight_bits": 4}])
def test_compressed_weights_are_compared_too(tmp_path, convert):
    idle = np.arange(32) == 0
    weights, changed = floats(w=W, c=idle * -1e5), floats(w=W * np.where(idle, -1, 1))
    assert against(tmp_path, DENSE % "Relu", weights, convert=convert).ok
    assert (
        against(tmp_path, DENSE % "Relu", weights, changed=changed, convert=convert).first_divergence.kind == "weights"
    )


@pytest.mark.parametrize("convert", [{"fp16": True}, {"fast_math": True}, {"weight_bits": 4}])
def test_a_flag_that_changed_nothing_does_not_widen_the_tolerance(tmp_path, convert):
    report = against(tmp_path, ROWS + "{ y = Mul (x, k) }", floats(k=2), changed=floats(k=2.01), convert=convert)
    assert (report.checks[0].status, report.notes) == ("fail", [])


def test_an_output_that_no_lossy_weight_reaches_keeps_the_full_tolerance(tmp_path):
    text = "g (float[n,64] x) => (y, z) { y = MatMul (x, w) z = Mul (x, k) }"
    report = against(tmp_path, text, floats(w=W, k=2), changed=floats(k=2.1), convert={"weight_bits": 4}, runs=1)
    assert [(check.name, check.status) for check in report.checks] == [("y", "pass"), ("z", "fail")]


@pytest.mark.parametrize("offset", [10, -40, 1000])
@pytest.mark.parametrize("bits", [4, 8])
def test_an_offset_does_not_hide_other_classes(tmp_path, offset, bits):
    weights, options = floats(w=W, c=[offset] * 32), {"convert": {"weight_bits": bits}, "runs": 1}
    assert against(tmp_path, DENSE % "Identity", weights, **options).ok
    report = against(tmp_path, DENSE % "Identity", weights, changed=floats(w=W[:, ::-1]), **options)
    assert report.checks[0].status == "fail"


@pytest.mark.parametrize("added", [[1e4] * 8, [0] * 7 + [-1e4], [0] * 6 + [-1e4, -1e9], [0] * 4 + [-3e3] * 4])
def test_an_offset_or_a_mask_does_not_hide_a_fault(tmp_path, added):
    text, weights = ROWS + "{ a = Mul (x, k) y = Add (a, m) }", floats(k=1, m=added)
    assert against(tmp_path, text, weights).ok
    assert against(tmp_path, text, weights, changed=floats(k=1.25), runs=1).checks[0].status == "fail"


def test_agreement_on_nothing_is_not_a_pass(tmp_path):
    text = "g (float[8] x) => (%s) { s = Sigmoid (x) above = Greater (s, k) y = NonZero (above) n = Size (y) }"
    for outputs in "y", "y, n":
        report = against(tmp_path, text % outputs, floats(k=2))
        assert report.exit_status == 3
        assert "y is empty in every run" in report.summary
    report = against(tmp_path, text % "y, s", floats(k=2))
    assert (report.ok, report.unexercised) == (True, ["the output y, which is always empty"])
    assert against(tmp_path, text % "y", floats(k=2), changed=floats(k=0.5)).exit_status == 1


def pixels_at_the_threshold(tmp_path, off, **options):
    """The threshold is the value of one pixel, and the file's weights are `off` by a share."""
    x = RNG.normal(0, 1, (1, 32, 48, 48)).astype(np.float32)
    weights = floats(w=FILTERS, k=np.sum(FILTERS[0] * x[0, :, :3, :3]))
    x[0, :, :, 3:] = np.tile(x[0, :, :3, :3], (1, 16, 15)) * RNG.normal(1, 1e-7, (32, 48, 45))
    return against(tmp_path, PIXELS, weights, changed=floats(w=FILTERS * (1 + off)), inputs={"x": x}, **options)


@pytest.mark.parametrize("engines", [REAL, BUNDLED])
def test_a_near_tie_is_a_warning_and_fails_only_if_strict(tmp_path, engines):
    report = pixels_at_the_threshold(tmp_path, 1e-6, **engines)
    assert (report.status, excuses(report), report.first_divergence) == ("pass", {"near-tie"}, None)
    assert "first at cut" in report.warnings[0]
    assert pixels_at_the_threshold(tmp_path, 1e-6, strict=True, **engines).exit_status == 1


@pytest.mark.parametrize("engines", [REAL, BUNDLED])
def test_a_fault_before_a_tie_is_no_near_tie(tmp_path, engines):
    report = pixels_at_the_threshold(tmp_path, 5e-4, **engines)
    assert (report.status, excuses(report)) == ("fail", {None})


def test_a_tie_excuses_only_the_elements_that_lie_at_it(tmp_path):
    text = "g (float[2] x) => (y) { s = Add (x, k) r = Round (s) y = Mul (r, m) }"
    weights, tie = floats(k=[0.2499998, 3], m=[1, 1]), floats(k=[0.2500002, 3])
    inputs = {"x": np.float32([0.25, 0.25])}
    assert excuses(against(tmp_path, text, weights, changed=tie, inputs=inputs)) == {"near-tie"}
    assert against(tmp_path, text, weights, changed=tie | floats(m=[1, 1.01]), inputs=inputs).exit_status == 1


def test_a_tie_inside_a_branch_is_proved_but_an_exact_one_is_a_fault(tmp_path):
    text = """g (float[2] x, bool c) => (y) {
        y = If <then_branch = t () => (a) { s = Mul (x, k) a = %s (s, bar) }, else_branch = e () => (b) { b = Less (x, k) }> (c)
    }"""  # noqa: E501
    inputs, k = {"x": np.float32([1.1, 2]), "c": np.True_}, np.float32(1.3)
    weights = floats(k=k, bar=np.float32(1.1) * k)
    assert excuses(against(tmp_path, text % "Greater", weights, changed=floats(k=k + 3e-7), inputs=inputs)) == {
        "near-tie"
    }
    assert not against(tmp_path, text % "Greater", floats(k=2, bar=4), other=text % "GreaterOrEqual", inputs=inputs).ok


@pytest.mark.parametrize("foreign", [False, True])
def test_winograds_rounding_is_a_warning_but_a_fault_of_its_size_is_not(tmp_path, foreign):
    text = "g (float[1,32,24,24] x) => (y) { [conv] y = Conv <pads = [1, 1, 1, 1]> (x, w) }"
    model, file = converted(tmp_path, text, floats(w=FILTERS))
    inputs = {"x": np.random.default_rng(0).normal(3, 1, (1, 32, 24, 24)).astype(np.float32)}
    other = model_of(text, weights=floats(w=FILTERS + 3e-3 * (np.arange(FILTERS.size) == 4).reshape(FILTERS.shape)))
    if foreign:
        rewrite(file, as_foreign)
    assert onnx2mnn.verify(other, file, inputs=inputs, **REAL).exit_status == 1
    report = onnx2mnn.verify(model, file, inputs=inputs, **REAL)
    assert report.ok
    if not excuses(report):
        pytest.skip("the runtime's kernels for this CPU are within the tolerance")
    assert excuses(report) == {"winograd"}
    assert onnx2mnn.verify(model, file, inputs=inputs, strict=True, **REAL).exit_status == 1


@pytest.mark.parametrize(("off", "options", "ok"), [(1e-6, {}, True), (1e-3, {}, False), (1e-6, {"rtol": 1e-4}, False)])
def test_a_chaotic_model_warns_if_every_node_is_sound(tmp_path, off, options, ok):
    body = " ".join(f"a{i} = Mul (x{i}, gain) x{i + 1} = Sin (a{i})" for i in range(12))
    text = f"g (float[64] x) => (x12) {{ x0 = Mul (x, k) {body} }}"
    report = against(tmp_path, text, floats(k=1.1, gain=7), changed=floats(k=1.1 + off), runs=1, **options)
    assert (report.ok, excuses(report)) == (ok, {"chaos" if ok else None})


@pytest.mark.parametrize("convert", [{"fp16": True}, {"weight_bits": 8}, {"weight_bits": 4}])
def test_on_a_probe_rounded_weights_are_excused_and_a_fault_beside_them_is_not(tmp_path, convert):
    text = "g (float[64,64] x) => (y) { z = MatMul (x, w) s = Sin (z) c = Min (z, k) t = Tanh (c) y = Add (s, t) }"
    weights, options = (
        floats(w=W / (4 if convert.get("weight_bits") == 4 else 1), k=1e6),
        {"convert": convert, "runs": 3},
    )
    report = against(tmp_path, text, weights, **options)
    assert (report.ok, excuses(report)) == (True, {"lossy"})
    text = text.replace("Tanh", "Softsign")
    assert against(tmp_path, text, weights | floats(k=6), changed=floats(k=9), **options).exit_status == 1


def test_a_tame_model_gets_no_excuse(tmp_path):
    model, file = converted(tmp_path, *stack(4))
    assert excuses(onnx2mnn.verify(model, file, **BUNDLED)) == set()
    alter_weight(file, "layer1", 0.02)
    assert excuses(onnx2mnn.verify(model, file, **BUNDLED)) == {None}


def test_no_array_of_an_earlier_run_is_kept(tmp_path):
    import tracemalloc

    model, file = converted(tmp_path, "g (float[100000] x) => (y) { y = Neg (x) }")

    def peak(runs):
        tracemalloc.start()
        assert onnx2mnn.verify(model, file, runs=runs, **BUNDLED).ok
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < peak(8) + 400_000


@pytest.mark.parametrize("inputs", [None, [{"x": np.eye(4, 8, k, np.float32)} for k in range(2)]])
def test_an_output_that_is_the_same_constant_in_every_run_verifies_nothing(tmp_path, inputs):
    text = ROWS + "{ s = Sigmoid (x) above = Greater (s, two) y = Where (above, x, zero) }"
    report = onnx2mnn.verify(*converted(tmp_path, text, floats(two=2, zero=0)), inputs=inputs, **BUNDLED)
    assert report.status == "unverified" and "constant in every run" in report.summary


def test_a_lossy_file_is_within_its_error_and_says_if_its_weights_were_not_compared(tmp_path):
    rounded = onnx2mnn.convert(network(), tmp_path / "a.mnn", weight_bits=8).path
    summary = onnx2mnn.verify(network(), rounded, inputs=images(2), **BUNDLED).summary
    assert summary == "verified: the outputs are within a relative L2 error of 0.1 in 2 runs"
    searched = onnx2mnn.convert(network(), tmp_path / "b.mnn", inputs=images(8), max_error=0.1).path
    report = onnx2mnn.verify(network(), searched, inputs=images(8), **BUNDLED)
    assert report.ok and any("not compared" in line and "rounded on samples" in line for line in report.unexercised)


def test_a_bug_of_the_bundled_executor_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    monkeypatch.setitem(KERNELS, "UnaryOp", KERNELS["UnaryOp"]._replace(function=lambda: None))
    report = onnx2mnn.verify(*converted(tmp_path, ROWS + "{ y = Sin (x) }"), **BUNDLED)
    assert report.status == "unverified" and "the bundled MNN executor failed" in report.summary
