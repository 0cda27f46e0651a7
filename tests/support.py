"""State a model in ONNX's text syntax, and assert what must hold of its conversion."""

import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx2mnn.converter.convert import check_model, convert_model
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from onnx2mnn.schema.alarms import without_alarms
from onnx2mnn.schema.file import read_model
from onnx2mnn.transforms.options import Options
from tests.harness.onnx_runtime import run_onnxruntime as run_onnxruntime
from tests.harness.onnx_runtime import try_onnxruntime
from tests.harness.runtime import run_on_runtime

DIFFERS = "its values differ"


class Gap(NamedTuple):
    """A kind of valid model that ONNX Runtime rejects or gets wrong. `tests/properties/gaps.py` lists them."""

    why: str
    sign: str
    """A pattern that fits the failure that `ask_onnxruntime` then reports."""
    example: dict | None
    """The arguments of `model_of` for a model that shows it."""


def missing(names, found):
    """Those of `names`, a string of words, that are not in `found`."""
    return set(names.split()) - set(found)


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


def tolerances_for(want):
    """Integers are exact. Floats get rtol 1e-3 and a floor of 2e-4 of the largest value; halves get ten times that."""
    slack = 0 if want.dtype.kind in "biu" else 10 if want.dtype.itemsize <= 2 else 1
    want = want.astype(np.float64)
    return slack * 1e-3, slack * 2e-4 * np.clip(np.abs(want[np.isfinite(want)]).max(initial=0), 1e-3, 1e4)


def assert_close(got, want, label="", rtol=None, atol=None):
    """The shapes are equal, both are integers or both floats, and the values are within `tolerances_for(want)`."""
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape, f"{label}: shape {got.shape}, expected {want.shape}"
    assert (got.dtype.kind in "biu") == (want.dtype.kind in "biu"), f"{label}: type {got.dtype}, expected {want.dtype}"
    rtol, atol = (usual if given is None else given for given, usual in zip((rtol, atol), tolerances_for(want)))
    got, want = got.astype(np.float64), want.astype(np.float64)
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, equal_nan=True, err_msg=label)


def assert_runs_close(results, expected, engine, rtol=None, atol=None, names=None):
    """Each of an engine's runs gives the expected values, for `names` or else for every output."""
    for index, (got, want) in enumerate(zip(results, expected, strict=True)):
        for name in names or want:
            assert_close(got[name], want[name], f"{engine}, run {index}, output {name}", rtol, atol)


def ask_onnxruntime(model, data_sets, reference, **comparison):
    """ONNX Runtime's outputs and "", if it runs the model and `reference` agrees. Otherwise None and the failure."""
    answer = try_onnxruntime(model, data_sets)
    if isinstance(answer, str):
        return None, answer
    try:
        assert_runs_close(reference, answer, "ONNX executor", **comparison)
    except AssertionError as difference:
        return None, f"{DIFFERS}: {difference}"
    return answer, ""


def assert_converts(
    text, *runs, opset=21, weights=None, rtol=None, atol=None, onnxruntime_fails="", onnxruntime_gaps=(), **options
):
    """Convert, then require that ONNX Runtime, the MNN runtime and both bundled executors agree.

    Returns the net, without the ops that test its inputs.

    Each of `runs` is one data set, as `feeds_for` takes it. ONNX Runtime is always run, and is the truth. Only where
    it fails and the call says why does the bundled ONNX executor take its place:

    - `onnxruntime_fails` says why it rejects this model or gets it wrong. If it does neither, the test fails.
    - `onnxruntime_gaps` is for generated models. It lists the `Gap`s that this one may fall into.
    """
    model = model_of(text, opset, weights)
    data_sets = [feeds_for(model, given, seed) for seed, given in enumerate(runs or [{}])]
    comparison = {"rtol": rtol, "atol": atol, "names": options.get("outputs")}
    reference = [OnnxExecutor(model).run(feeds) for feeds in data_sets]
    expected, failure = ask_onnxruntime(model, data_sets, reference, **comparison)
    if onnxruntime_fails:
        assert failure, f"ONNX Runtime agrees, so this no longer holds: {onnxruntime_fails}"
    elif not any(re.search(gap.sign, failure, re.DOTALL) for gap in onnxruntime_gaps):
        assert not failure, f"ONNX Runtime fails, and the test gives no reason: {failure}"
    with tempfile.TemporaryDirectory() as folder:
        path = convert_model(model, Path(folder, "model.mnn"), Options(**options)).path
        file = read_model(path)
        engines = {"MNN runtime": run_on_runtime(path, data_sets)}
        engines["MNN executor"] = [MnnExecutor(file).run(feeds) for feeds in data_sets]
    for engine, results in engines.items():
        assert_runs_close(results, expected or reference, engine, **comparison)
    return without_alarms(file.net)


def convert_text(text, folder, opset=21, weights=None, name="model", **options):
    """Convert a model into `folder`, and return the file's path."""
    return convert_model(model_of(text, opset, weights), Path(folder, f"{name}.mnn"), Options(**options)).path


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
