"""Each quirk of half precision is real on ARM and in the simulation, and its guard mends it on both."""

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.converter.convert import convert_model
from onnx2mnn.converter.samples.settings import SampleSettings
from onnx2mnn.transforms.backend.quirk import ARM_FP16, IN_HALF, Effect
from onnx2mnn.transforms.backend.quirks import collect_quirks
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.pipeline import Pipeline
from tests.converter.optimize.half.models import Model, normal, said
from tests.harness.arm import needs_arm, run_on_arm
from tests.harness.half import holds, on_arm, simulate
from tests.harness.runtime import run_on_runtime
from tests.support import assert_runs_close

FAULTS = [quirk for quirk in collect_quirks() if quirk.effect is not Effect.SLOWNESS]
QUIRKS = {quirk.name: Model(quirk.shown_by, quirk.at) for quirk in FAULTS if quirk.on in (ARM_FP16, IN_HALF)}
QUIRKS["loop-overwrites-iteration"] = Model(
    """(float[3,2] x, float[2] start, int64 n) => (y) {
        y = Loop(n, "", start) <body = b (int64 i, bool c, float[2] sum) => (bool go, float[2] next) {
            go = Identity(c) row = Gather(x, i) next = Add(sum, row) }> }""",
    [{"n": 3}],
)
QUIRKS["half-stale-copy, across calls"] = Model(
    """(bool c, float[N] x) => (y) { t = Tanh(x) y = If(c) <else_branch = e () => (q) { q = Neg(x) },
        then_branch = t () => (p) { p = Add(x, t) }> }""",
    [{"c": True, "N": n} for n in (3, 3, 3, 50, 50, 2)],
)
LEFT_TO_CHANCE = {name for name in QUIRKS if name.startswith("half-stale-copy")}
"""On the device these show only if the allocator reuses an address."""
SAFE_BY_DEFAULT = {
    "iteration": QUIRKS["loop-overwrites-iteration"],
    "scan": Model(
        """(float[2] x) => (y) <int64 n = {300}, float decay = {0.99}> {
            last, y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] v) => (bool g, float[2] w, float[2] row) {
                g = Identity(c) w = Neg(v) row = Mul(v, decay) }> }""",
        [{}],
    ),
    "mish": Model("(float[5] x) => (y) { y = Mish(x) }", [{"x": [-9, 1, 5.5, 10, 300]}]),
    "round": Model("(float[6] x) => (y) { y = Round(x) }", [{"x": [0.2, 0.5, 1.5, 2.5, -2.5, 700.5]}]),
    "pool": Model("(float[1,2,64,64] x) => (y) { y = GlobalAveragePool(x) }", [{"x": normal(1, 2, 64, 64, mean=2)}]),
    "mean": Model("(float[N] x) => (y) { y = ReduceMean(x) }", [{"x": normal(20000, mean=9)}]),
}
MASKED_ROWS = """(float[3,N] x, bool[3,N] keep, float[N,2] v) => (y, z) <float zero = {0}> {
    mask = Where(keep, zero, minus_infinity) scores = Add(x, mask) p = Softmax(scores) lost = IsNaN(p)
    y = Where(lost, zero, p) z = MatMul(y, v) }"""


def files(name, tmp_path):
    """The file for the target, the default one with no guard for the quirk, and the model's calls and outputs."""
    model, calls, expected = QUIRKS[name].build()
    guarded = convert_model(model, tmp_path / "guarded.mnn", Options(target="arm-fp16")).path
    without = Pipeline(frozenset([name, "long-sum-drifts"]))
    unguarded = convert_model(model, tmp_path / "unguarded.mnn", Options(), pipeline=without).path
    return guarded, unguarded, (calls, expected)


@pytest.mark.parametrize("name", QUIRKS)
def test_the_simulation_has_the_quirk_and_the_guard_holds_in_float32_too(name, tmp_path):
    guarded, unguarded, (calls, expected) = files(name, tmp_path)
    assert holds(simulate, guarded, calls, expected) and not holds(simulate, unguarded, calls, expected)
    assert_runs_close(run_on_runtime(guarded, calls), expected, "MNN runtime")


@needs_arm
def test_arm_has_each_quirk_and_no_guarded_file_meets_it(tmp_path):
    found = {}
    for name in QUIRKS:
        guarded, unguarded, truth = files(name, tmp_path)
        found[name] = holds(on_arm, guarded, *truth), name in LEFT_TO_CHANCE or not holds(on_arm, unguarded, *truth)
    assert found == dict.fromkeys(QUIRKS, (True, True))


@pytest.mark.parametrize("engine", [simulate, pytest.param(on_arm, marks=needs_arm)])
def test_the_default_file_takes_the_safe_forms_that_cost_nothing(engine, tmp_path):
    for name, case in SAFE_BY_DEFAULT.items():
        model, calls, expected = case.build()
        done = onnx2mnn.convert(model, tmp_path / "model.mnn")
        assert holds(engine, done.path, calls, expected) and not said(done, "fp32-only"), name


@pytest.mark.parametrize("name", ["half-clamps-constants", "half-grid-sample-corners", "half-stale-copy"])
def test_a_default_file_that_meets_a_quirk_has_a_note(name, tmp_path):
    model, _, _ = QUIRKS[name].build()
    assert "Precision_High" in said(onnx2mnn.convert(model, tmp_path / "model.mnn"), "fp32-only")


@pytest.mark.parametrize("run", [run_on_runtime, pytest.param(run_on_arm, marks=needs_arm)])
def test_a_masked_row_is_zero_at_any_length(run, tmp_path):
    runs = [{"N": n, "keep": np.arange(n) < np.array([[n], [0], [2]])} for n in (3, 8, 13)]
    model, calls, expected = Model(MASKED_ROWS, runs, {"minus_infinity": np.float32(-np.inf)}).build()
    assert_runs_close(run(onnx2mnn.convert(model, tmp_path / "model.mnn").path, calls), expected, "MNN runtime")
    done = convert_model(model, tmp_path / "half.mnn", Options(target="arm-fp16"), samples=SampleSettings(inputs=calls))
    assert holds(on_arm if run is run_on_arm else simulate, done.path, calls, expected)
