"""A large LSTM has its weights in its table, unless it has states or the file stores its weights in another way."""

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.schema.file import read_model
from tests.harness.arm import needs_arm
from tests.harness.gpus import needs_gpus, run_on_gpu
from tests.harness.half import holds, on_arm
from tests.harness.old_release import OLD_PYTHON, needs_old
from tests.harness.runtime import run_on_runtime
from tests.harness.session import run_on_session
from tests.support import assert_converts, assert_runs_close, convert_text, feeds_for, model_of

SHAPES = {"w": (2, 1024, 9), "r": (2, 1024, 256), "bias": (2, 2048)}
WEIGHTS = {name: np.random.default_rng(0).normal(0, 0.06, shape).astype(np.float32) for name, shape in SHAPES.items()}
TEXT = 'g (float[T,N,9] x) => (y) { y, h, c = LSTM<hidden_size=256, direction="bidirectional">(x, w, r, bias) }'
FORWARD = {name: weight[:1] for name, weight in WEIGHTS.items()}
CALLS = [{"T": 3, "N": 2}, {"T": 1, "N": 1}, {"T": 0, "N": 1}, {"T": 18, "N": 3}, {"T": 3, "N": 2}]


def count_operands(net):
    return [len(op.inputs) for op in net.ops if op.type == "LSTM"]


def make_calls(batch=None):
    model, sizes = model_of(TEXT, weights=WEIGHTS), (given | {"N": batch or given["N"]} for given in CALLS)
    return [feeds_for(model, given, seed) for seed, given in enumerate(sizes) if given["T"]]


def test_it_gives_onnxs_values_at_every_size():
    assert count_operands(assert_converts(TEXT, *CALLS, weights=WEIGHTS, atol=1e-5)) == [1, 1]


@pytest.mark.parametrize(
    ("text", "options"),
    [(TEXT.replace("(y)", "(y, c)"), {}), (TEXT, {"external_weights": True}), (TEXT, {"fp16": True})],
    ids=["state", "external", "halves"],
)
def test_other_layers_keep_their_operands(text, options, tmp_path):
    assert count_operands(read_model(convert_text(text, tmp_path, weights=WEIGHTS, **options)).net) == [4, 4]


def test_the_file_is_verified_and_converted_back(tmp_path):
    path = convert_text(TEXT, tmp_path, weights=WEIGHTS)
    assert onnx2mnn.verify(model_of(TEXT, weights=WEIGHTS), path, runs=2).ok
    onnx2mnn.to_onnx(path, tmp_path / "back.onnx")
    assert onnx2mnn.verify(tmp_path / "back.onnx", path, runs=2).ok


def test_a_session_and_a_module_that_rearranges_agree(tmp_path):
    path, calls = convert_text(TEXT, tmp_path, weights=WEIGHTS), make_calls()
    expected = run_on_runtime(path, calls, "rearranged")
    assert_runs_close([run_on_session(path, *call) for call in zip(calls, expected)], expected, "session")


@needs_old
def test_the_oldest_runtime_agrees(tmp_path):
    path, calls = convert_text(TEXT, tmp_path, weights=WEIGHTS, target_version="3.0"), make_calls()
    assert_runs_close(run_on_runtime(path, calls, python=OLD_PYTHON), run_on_runtime(path, calls), "MNN 3.0.0")


@needs_arm
def test_it_runs_in_half_precision(tmp_path):
    path, calls = convert_text(TEXT, tmp_path, weights=WEIGHTS), make_calls()
    assert holds(on_arm, path, calls, run_on_runtime(path, calls))


@needs_gpus
@pytest.mark.parametrize("kernels", ["opencl-buffers", "opencl-images", "vulkan-images"])
def test_one_sample_is_right_on_the_gpus_that_add_the_bias(kernels, tmp_path):
    path, calls = (
        convert_text(TEXT.replace(', direction="bidirectional"', ""), tmp_path, weights=FORWARD),
        make_calls(1),
    )
    assert_runs_close(run_on_gpu(path, calls, kernels), run_on_runtime(path, calls), kernels, atol=1e-5)
