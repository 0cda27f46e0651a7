"""State a model in ONNX's text syntax, and assert what must hold of its conversion."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.runtime import run_on_runtime
from onnx2mnn.converter.pipeline import check_model, convert_model
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from onnx2mnn.schema.file import read_model
from onnx2mnn.transforms.options import Options


def model_of(text, opset=21, weights=None):
    """`weights` maps a name to an array, or to the shape of a random one. A ModelProto is returned as it is."""
    if isinstance(text, onnx.ModelProto):
        return text
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>\n{text}')
    rng = np.random.default_rng(1)
    for name, data in (weights or {}).items():
        array = rng.standard_normal(data).astype(np.float32) if isinstance(data, tuple) else np.asarray(data)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def feeds_for(model, given, seed=0):
    """`given` maps input names to data and dimension names to sizes. The rest is random, with unnamed sizes 3."""
    rng, feeds = np.random.default_rng(seed), {}
    constants = {tensor.name for tensor in model.graph.initializer}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        shape = [d.dim_value if d.HasField("dim_value") else given.get(d.dim_param, 3) for d in tensor.shape.dim]
        if info.name in given:
            feeds[info.name] = np.asarray(given[info.name], dtype)
        elif info.name not in constants:
            data = (
                rng.integers(0, 2 if dtype.kind == "b" else 5, shape) if dtype.kind in "biu" else rng.normal(size=shape)
            )
            feeds[info.name] = np.asarray(data).astype(dtype)
    return feeds


def run_onnxruntime(model, data_sets):
    """The outputs for each data set, or None if ONNX Runtime cannot load the model."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception:
        return None
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, feeds))) for feeds in data_sets]


def assert_close(got, want, label="", rtol=None, atol=None):
    """Integers are exact. Floats get rtol 1e-3 and a floor of 2e-4 of the largest value; halves get ten times that."""
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape, f"{label}: shape {got.shape}, expected {want.shape}"
    exact = want.dtype.kind in "biu"
    assert (got.dtype.kind in "biu") == exact, f"{label}: type {got.dtype}, expected {want.dtype}"
    slack = 0 if exact else 10 if want.dtype.itemsize <= 2 else 1
    got, want = got.astype(np.float64), want.astype(np.float64)
    scale = np.clip(np.abs(want[np.isfinite(want)]).max(initial=0), 1e-3, 1e4)
    rtol, atol = slack * 1e-3 if rtol is None else rtol, slack * 2e-4 * scale if atol is None else atol
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, equal_nan=True, err_msg=label)


def assert_converts(text, *runs, opset=21, weights=None, rtol=None, atol=None, truth="onnxruntime", **options):
    """Convert, then require that ONNX Runtime, the MNN runtime and both bundled executors agree. Returns the net.

    Each of `runs` is one data set, as `feeds_for` takes it. Where ONNX Runtime cannot load the model, or with
    `truth="reference"` where it departs from the standard, the bundled ONNX executor is the truth.
    """
    model = model_of(text, opset, weights)
    data_sets = [feeds_for(model, given, seed) for seed, given in enumerate(runs or [{}])]
    reference = [OnnxExecutor(model).run(feeds) for feeds in data_sets]
    expected = (run_onnxruntime(model, data_sets) if truth == "onnxruntime" else None) or reference
    with tempfile.TemporaryDirectory() as folder:
        path = convert_model(model, Path(folder, "model.mnn"), Options(**options)).path
        file = read_model(path)
        engines = {"ONNX executor": reference, "MNN runtime": run_on_runtime(path, data_sets)}
        engines["MNN executor"] = [MnnExecutor(file).run(feeds) for feeds in data_sets]
    for engine, results in engines.items():
        for index, (got, want) in enumerate(zip(results, expected)):
            for name in options.get("outputs") or want:
                assert_close(got[name], want[name], f"{engine}, run {index}, output {name}", rtol, atol)
    return file.net


def assert_refused(text, *words, opset=21, weights=None, **options):
    """The model is refused, and each of `words` is in some problem. Returns the problems."""
    problems = check_model(model_of(text, opset, weights), Options(**options)).problems
    assert problems, "the model converts"
    for word in words:
        assert word in str(problems), problems
    return problems


def op_counts(net):
    """How often each op occurs in the main graph. A unary, binary or reducing op also counts as its kind, like MUL."""
    kinds = [op.main.kind.name for op in net.ops if op.type in ("UnaryOp", "BinaryOp", "Reduction")]
    return Counter([op.type for op in net.ops] + kinds)
