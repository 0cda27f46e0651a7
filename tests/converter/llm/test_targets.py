"""A folder is right in half precision, on an older release, and with no setting changed."""

import json
import os
import subprocess

import numpy as np
import pytest

import onnx2mnn
from tests.converter.llm.decoders import write_source
from tests.converter.llm.support import IDS, Reference, compared, measure_logits, ops_of, read_json
from tests.harness.arm import needs_arm
from tests.harness.gpus import needs_gpus, python_of

FAR = 8100
RUN_ENGINE = """
import json, sys, MNN, numpy
llm = MNN.llm.create(sys.argv[1] + "/config.json")
llm.set_config(sys.argv[4])
llm.load()
llm.set_context({"all_seq_len": int(sys.argv[2])})
rows = [numpy.array(llm.forward(ids).read()).ravel() for ids in json.loads(sys.argv[3])]
numpy.save(sys.argv[1] + ".npy", rows)
"""


def converted(tmp_path, options=None, **design):
    source = write_source(tmp_path / "source", **design)
    return source, onnx2mnn.convert_llm(source, tmp_path / "out", **options or {})


def run_engine_in(python, folder, start, **settings):
    """The logits at positions 8 to 10 of `IDS`, from a prompt and two steps that begin at position `start`."""
    calls, settings = [IDS[:9], IDS[9:10], IDS[10:11]], {"thread_num": 1, **settings}
    command = [python, "-c", RUN_ENGINE, str(folder), str(start), json.dumps(calls), json.dumps(settings)]
    subprocess.run(command, check=True, capture_output=True, cwd=folder.parent)
    return np.load(f"{folder}.npy")


@needs_gpus
@pytest.mark.parametrize(("bits", "tolerance"), [(None, 3e-3), (8, 0.03)])
@pytest.mark.parametrize(("kernels", "backend"), [("opencl-buffers", "opencl"), ("vulkan-buffers", "vulkan")])
def test_a_folder_is_right_on_a_gpu(kernels, backend, bits, tolerance, tmp_path):
    source, done = converted(tmp_path, dict(weight_bits=bits), mixers=("conv",))
    logits = run_engine_in(python_of(kernels), done.path, 0, backend_type=backend, precision="high")
    assert measure_logits(logits, Reference(source).logits(IDS[:11])[8:])[0] < tolerance


@needs_arm
def test_a_loud_residual_at_a_far_position_is_right_in_half_precision_on_arm(tmp_path):
    source, done = converted(tmp_path, computes_angles=True, context=8192, loudness=2e5)
    assert done.precision == read_json(done.path / "config.json")["precision"] == "low"
    logits = run_engine_in(os.environ["ONNX2MNN_ARM_PYTHON"], done.path, FAR)
    error = measure_logits(logits, Reference(source).logits(IDS[:11])[8:])[0]
    assert 1e-4 < error < 0.02  # rotary attention depends only on distances; float32 would be closer


def test_scaling_changes_no_result_and_positions_go_on_past_the_context(engine, tmp_path):
    source, done = converted(tmp_path, computes_angles=True, loudness=2e5)
    assert any("scaled" in note.text for note in done.notes) and compared(engine, source, done.path)[0] < 3e-3
    assert measure_logits(engine("logits", [IDS[:9]], 60_000), Reference(source).logits(IDS[:9])[8:])[0] < 3e-3


@pytest.mark.parametrize(
    ("design", "cause"),
    [
        (dict(positions="per-head", computes_angles=True, context=8192), "its results are off by"),
        (dict(loudness=1e30, windows=(0,)), "too large"),
    ],
)
def test_what_does_not_hold_in_half_precision_gets_full_precision(design, cause, tmp_path):
    _, done = converted(tmp_path, **design)
    assert done.precision == read_json(done.path / "config.json")["precision"] == "high"
    assert any(cause in note.text for note in done.notes)


def test_no_setting_depends_on_a_call_of_set_config(tmp_path):
    _, done = converted(tmp_path, dict(weight_bits=8), windows=(0,))
    assert not {"chunk", "attention_mode"} & read_json(done.path / "config.json").keys()


@pytest.mark.parametrize(
    "design", [dict(turned=8, windows=(0, 7), gated=True), dict(mixers=("delta", "conv"), positions="learned")], ids=str
)
def test_a_folder_for_3_6_0_has_no_later_op(design, engine, tmp_path):
    source, done = converted(tmp_path, dict(target_version="3.6.0"), **design)
    assert compared(engine, source, done.path)[0] < 3e-3
    assert done.oldest_runtime == read_json(done.path / "llm_config.json")["onnx2mnn"]["oldest_runtime"] == "3.6.0"
    for op in ops_of(done.path):
        assert op.type != "RoPE" and op.default_layout.name != "NC4HW4" and not getattr(op.main, "packed_output", False)
        assert op.type != "BinaryOp" or op.main.kind.name != "MUL_SILU"
