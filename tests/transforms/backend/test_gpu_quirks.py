"""Each fault of a GPU backend in the table of quirks is real, and its guard mends it and is right on the CPU too."""

import pytest

from onnx2mnn.converter.convert import convert_model
from onnx2mnn.schema import writer
from onnx2mnn.transforms.backend.quirk import Effect
from onnx2mnn.transforms.backend.quirks import collect_quirks
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.pipeline import Pipeline
from onnx2mnn.transforms.target import CPU
from tests.harness.gpus import KERNEL_SETS, needs_gpus, run_on_gpu
from tests.harness.runtime import run_on_runtime
from tests.support import assert_runs_close
from tests.transforms.backend.test_quirks import case_of

QUIRKS = [quirk for quirk in collect_quirks() if quirk.effect is Effect.WRONG_VALUE and not quirk.on.backends & CPU]
each_quirk = pytest.mark.parametrize("quirk", QUIRKS, ids=lambda quirk: quirk.name)


def convert(quirk, model, path, *disabled):
    with pytest.MonkeyPatch.context() as patch:
        if "gpu-bias-overreads" in disabled:  # the writer knows no target
            patch.setattr(writer, "_make_trailer", lambda data: b"")
        options = Options(**{**quirk.options, "target": "gpu"})
        return convert_model(model, path, options, pipeline=Pipeline(frozenset(disabled))).path


@each_quirk
def test_the_guard_changes_the_smallest_model_and_is_right_on_the_cpu(quirk, tmp_path):
    model, calls, expected = case_of(quirk)
    guarded = convert(quirk, model, tmp_path / "guarded.mnn")
    assert guarded.read_bytes() != convert(quirk, model, tmp_path / "unguarded.mnn", quirk.name).read_bytes()
    for mode in "fp32", "rearranged":
        assert_runs_close(run_on_runtime(guarded, calls, mode), expected, f"MNN runtime ({mode})")


@needs_gpus
@each_quirk
def test_the_smallest_model_is_wrong_without_the_guard_and_right_with_it(quirk, tmp_path):
    model, calls, expected = case_of(quirk)
    precision, tolerances = ("fp16", {"rtol": 2e-2, "atol": 2e-2}) if quirk.on.precision else ("fp32", {})
    low_memory = quirk.on.mode == "low-memory"

    def find_faults(path):
        faults = {}
        for kernels in KERNEL_SETS:
            try:
                assert_runs_close(
                    run_on_gpu(path, calls, kernels, precision, low_memory), expected, kernels, **tolerances
                )
            except AssertionError as fault:
                faults[kernels] = str(fault)
        return faults

    assert not find_faults(convert(quirk, model, tmp_path / "guarded.mnn"))
    assert quirk.is_erratic or find_faults(convert(quirk, model, tmp_path / "unguarded.mnn", quirk.name))
