"""Each wrong value in the table of quirks is real, and its guard mends it. Two files beside this have the rest."""

import os
import re
import sys

import numpy as np
import pytest

from onnx2mnn.converter.convert import convert_model
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from onnx2mnn.transforms.backend.quirk import Effect
from onnx2mnn.transforms.backend.quirks import collect_quirks
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.pipeline import PASSES, Pipeline
from onnx2mnn.transforms.target import CPU, Target
from tests import ROOT
from tests.harness.arm import needs_arm, run_on_arm
from tests.harness.child import ChildFailed
from tests.harness.onnx_runtime import try_onnxruntime
from tests.harness.runtime import run_on_runtime
from tests.support import assert_runs_close, feeds_for, model_of

OLD_PYTHON = os.environ.get("ONNX2MNN_OLD_PYTHON")
OLDEST = Target(release=(3, 0))


def _is_on_the_cpu(quirk):
    return quirk.on.precision is None and bool(quirk.on.backends & CPU)


WRONG_VALUES = [quirk for quirk in collect_quirks() if quirk.effect is Effect.WRONG_VALUE and _is_on_the_cpu(quirk)]
# For these the bundled executor is the truth, at the opset given.
WITHOUT_ONNXRUNTIME = {
    "expm1-log1p": 29,  # ONNX Runtime reads no such opset
    "pool-padding": 21,  # it refuses padding that is as wide as the kernel
    "floormod-inexact": 29,  # ONNX Runtime has no flooring Mod of floats
    "grid-sample-far-points": 21,  # it gives 0 for such a point, where the standard has the border
    "pad-reflects-once": 21,  # it refuses to reflect twice
}


def case_of(quirk):
    """The smallest model that shows a quirk, the calls that show it, and their right outputs."""
    model = model_of(f"g {quirk.shown_by}", WITHOUT_ONNXRUNTIME.get(quirk.name, 21))
    calls = [feeds_for(model, given, seed) for seed, given in enumerate(quirk.at)]
    bundled = quirk.name in WITHOUT_ONNXRUNTIME
    expected = [OnnxExecutor(model).run(feeds) for feeds in calls] if bundled else try_onnxruntime(model, calls)
    return model, calls, expected


@pytest.mark.parametrize("quirk", WRONG_VALUES, ids=lambda quirk: quirk.name)
def test_the_smallest_model_is_wrong_without_the_guard_and_right_with_it(quirk, tmp_path):
    python, options = sys.executable, Options(**quirk.options)
    if quirk.on.in_fast_math_builds or quirk.on.includes(OLDEST) > quirk.on.includes(Target()):
        python = OLD_PYTHON  # it is built with fast math, and stands in for iOS
        options = Options() if quirk.is_guarded_for(Target()) else Options(target_version="3.0")
    elif not quirk.on.includes(Target()):
        python = os.environ.get("ONNX2MNN_3_4_PYTHON")
    if not python:
        pytest.skip("set ONNX2MNN_OLD_PYTHON and ONNX2MNN_3_4_PYTHON to Pythons that have MNN 3.0.0 and 3.4.0")
    model, calls, expected = case_of(quirk)

    def converted(name, *disabled):
        return convert_model(model, tmp_path / name, options, pipeline=Pipeline(frozenset(disabled))).path

    def assert_right(path):
        assert_runs_close(run_on_runtime(path, calls, quirk.on.mode or "fp32", python=python), expected, "MNN runtime")

    assert_right(converted("guarded.mnn"))
    if sys.platform == "win32" and quirk.name == "squeeze-stale-strides":
        pytest.skip("the guarded file is right, but the fault itself does not show on the Windows wheel")
    unguarded = converted("unguarded.mnn", quirk.name)
    with pytest.raises((AssertionError, ChildFailed)):
        assert_right(unguarded)


@needs_arm
def test_the_default_file_of_each_smallest_model_is_right_on_arm(tmp_path):
    """One test for all rows, so that only one worker of the suite starts the emulator for them."""
    faults = {}
    for quirk in WRONG_VALUES:
        model, calls, expected = case_of(quirk)
        path = convert_model(model, tmp_path / "model.mnn", Options()).path
        try:
            assert_runs_close(run_on_arm(path, calls), expected, "MNN on ARM")
        except AssertionError as fault:
            faults[quirk.name] = str(fault)
    assert not faults


@needs_arm
def test_the_emulated_core_computes_in_the_precision_asked_for(tmp_path):
    model = model_of("g (float[1] x) => (y) { y = Mul(x, x) }")
    path, calls = convert_model(model, tmp_path / "model.mnn", Options()).path, [feeds_for(model, {"x": [47]})]
    assert [run_on_arm(path, calls, precision)[0]["y"][0] for precision in ("fp32", "fp16")] == [2209, 2208]


def test_every_row_is_complete():
    for quirk in collect_quirks():
        assert re.fullmatch(r"[a-z0-9-]+", quirk.name) and quirk.fault.endswith(".") and quirk.way_round.endswith(".")


def test_no_two_parts_of_the_pipeline_share_a_name():
    rewrites = {item for step in PASSES for item in step.rewrites}
    names = [item.name for item in (*PASSES, *rewrites)]
    assert len(set(names)) == len(names)


def test_the_page_of_quirks_is_current():
    page = ROOT / "docs" / "quirks.md"
    text = page.read_text("utf-8")
    current = text[: text.index("| Quirk |")] + render_markdown_table()
    if os.environ.get("ONNX2MNN_UPDATE_DOCS"):
        page.write_text(text := current, "utf-8")
    assert text == current, "run this test with ONNX2MNN_UPDATE_DOCS=1"


def render_markdown_table():
    rows = [(f"`{q.name}`", q.effect.value, q.on.label, q.fault, q.way_round) for q in collect_quirks()]
    header = ("Quirk", "Effect", "Targets", "Fault", "Way round"), ("---",) * 5
    return "".join(f"| {' | '.join(row)} |\n" for row in [*header, *rows])


def test_a_reshape_to_a_scalar_runs_in_a_module_that_rearranges(tmp_path):
    model = model_of("g (float[N] x) => (y) <int64[0] none = {}> { y = Reshape(x, none) }")
    path = convert_model(model, tmp_path / "model.mnn", Options()).path
    (outputs,) = run_on_runtime(path, [{"x": np.float32([3])}], "rearranged")
    assert outputs["y"].shape == () and outputs["y"] == 3
