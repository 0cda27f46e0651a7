"""Integer weights in a file for a GPU give what they give on the CPU, in every format and memory mode."""

import numpy as np
import pytest

from onnx2mnn.converter.convert import convert_model
from onnx2mnn.schema.decode import weight_bits
from onnx2mnn.schema.file import read_model
from onnx2mnn.transforms.options import Options
from tests.harness.gpus import KERNEL_SETS, needs_gpus, run_on_gpu
from tests.harness.onnx_runtime import try_onnxruntime
from tests.harness.runtime import run_on_runtime
from tests.support import assert_runs_close, feeds_for, model_of

# For each layer: the input's shape, the weight's shape and the operator.
LAYERS = {
    "pointwise": ("1,64,3,3", (24, 64, 1, 1), "Conv"),
    "30 channels": ("1,30,3,3", (25, 30, 1, 1), "Conv"),
    "3x3": ("1,64,5,5", (10, 64, 3, 3), "Conv"),
    "any rows": ("1,N,64", (64, 24), "MatMul"),
    "many ragged filters": ("1,N,6", (6, 4101), "MatMul"),
}
FORMATS = [(2, None), (3, 32), (4, None), (4, 32), (6, None), (8, None), (8, 32)]


def convert_layer(name, path, **options):
    shape, weight_shape, operator = LAYERS[name]
    weight = np.random.default_rng(0).normal(0, 0.1, weight_shape).astype(np.float32)
    model = model_of(f"g (float[{shape}] x) => (y) {{ y = {operator}(x, w) }}", 21, {"w": weight})
    calls = [feeds_for(model, {"N": rows}, rows) for rows in (1, 5)]
    return model, convert_model(model, path, Options(**options)).path, calls


def find_layer(path):
    """The width of the file's one convolution, and the width that its table states."""
    file = read_model(path)
    [conv] = [op.main for op in file.net.ops if op.type == "Convolution"]
    return weight_bits(conv, file), conv.coded.max_or_bits


@pytest.mark.parametrize(("bits", "stated"), [(2, 2), (3, 3), (4, 4), (5, 8), (7, 8), (8, 8)])
def test_a_file_states_the_width_in_which_the_runtime_loads_its_codes(bits, stated, tmp_path):
    assert find_layer(convert_layer("pointwise", tmp_path / "m.mnn", weight_bits=bits)[1]) == (bits, stated)


@pytest.mark.parametrize(
    ("name", "bits", "block", "stored"),
    [
        ("pointwise", 2, None, 5),
        ("pointwise", 4, 32, 5),
        ("3x3", 6, None, 6),
        ("3x3", 4, 32, 8),
        ("any rows", 4, 32, 8),
    ],
)
def test_a_format_that_a_gpu_misreads_gives_way_to_a_wider_one(name, bits, block, stored, tmp_path):
    model, path, _ = convert_layer(name, tmp_path / "m.mnn", target="gpu", weight_bits=bits, weight_block=block)
    assert find_layer(path)[0] == stored
    notes = convert_model(model, path, Options(target="gpu", weight_bits=bits, weight_block=block)).notes
    assert any(f"weights have {stored} bits" in note.text for note in notes) == (stored > bits)


@pytest.mark.parametrize("name", LAYERS)
def test_8_bits_for_a_gpu_are_as_accurate_as_for_a_cpu(name, tmp_path):
    def measure_error(**options):
        model, path, _ = convert_layer(name, tmp_path / "m.mnn", weight_bits=8, **options)
        calls = [feeds_for(model, {"N": 5}, seed) for seed in range(30)]
        pairs = zip(run_on_runtime(path, calls), try_onnxruntime(model, calls))
        return np.linalg.norm([got["y"] - expected["y"] for got, expected in pairs])

    assert measure_error(target="gpu") < 1.2 * measure_error()


@needs_gpus
@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize("bits", [3, 8])
def test_unused_channels_and_the_rows_of_a_table_give_the_values_of_the_cpu(bits, kernels, tmp_path):
    rng = np.random.default_rng(0)
    weights = {"table": rng.normal(0, 1, (200, 48)), "k": rng.normal(0, 1, (3, 4, 1, 1))}
    weights |= {"w": rng.uniform(0, 1, (11, 3, 3, 3))}
    text = """g (int64[1,4,5] ids) => (y) {
        rows = Gather(table, ids) few = Conv(rows, k) halves = Sigmoid(few) y = Conv(halves, w) }"""
    model = model_of(text, 21, {name: data.astype(np.float32) for name, data in weights.items()})
    path = convert_model(model, tmp_path / "m.mnn", Options(target="gpu", weight_bits=bits)).path
    calls = [{"ids": rng.integers(0, 200, (1, 4, 5))}]
    assert_runs_close(run_on_gpu(path, calls, kernels), run_on_runtime(path, calls), kernels)


@needs_gpus
@pytest.mark.parametrize("low_memory", [False, True], ids=["normal", "low-memory"])
@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize("name", LAYERS)
def test_every_format_gives_the_values_of_the_cpu(name, kernels, low_memory, tmp_path):
    for bits, block in FORMATS:
        for external in False, True:
            options = {"target": "gpu", "weight_bits": bits, "weight_block": block, "external_weights": external}
            _, path, calls = convert_layer(name, tmp_path / f"{bits}-{block}-{external}.mnn", **options)
            got = run_on_gpu(path, calls, kernels, low_memory=low_memory)
            assert_runs_close(got, run_on_runtime(path, calls), path.name)
