"""How a case of `field` is stated and written."""

from __future__ import annotations

import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.harness.folders import write_case

INT64_MAX = 2**63 - 1
CASES: dict[str, tuple] = {}


def case(name: str, opset: int, graph: str, *runs: dict, weights: dict | None = None, edit=None, **settings) -> None:
    """Register `graph`, in ONNX text syntax. An output written without a type gets the inferred one.

    Each of `runs` is a data set: it gives sizes to named dimensions and values to inputs. Inputs it leaves out
    are drawn from a normal distribution. A value, here and in `weights`, is a shape (a tuple: normal floats),
    a function of the random generator, or a literal. `edit` may change the finished model.
    """
    assert name not in CASES, name
    CASES[name] = (opset, graph, runs or ({},), weights or {}, edit, settings)


def uniform(low: float, high: float, *shape: int):
    return lambda rng: rng.uniform(low, high, shape).astype(np.float32)


def integers(low: int, high: int, *shape: int, dtype: type = np.int64):
    return lambda rng: rng.randint(low, high, shape, dtype=np.int64).astype(dtype)


def batch_norm(channels: int) -> dict:
    return dict(gamma=(channels,), beta=(channels,), mean=(channels,), var=uniform(0.5, 2, channels))


def draw(value: object, rng: np.random.RandomState, scale: float = 1.0) -> np.ndarray:
    if isinstance(value, tuple):
        return np.asarray(rng.normal(0, scale, value), np.float32)
    return np.asarray(value(rng) if callable(value) else value)


def write(folder: Path, opset: int, graph: str, runs: tuple, weights: dict, edit, settings: dict) -> None:
    rng = np.random.RandomState(zlib.crc32(folder.name.encode()))
    imports = "".join(f', "{domain}": 1' for domain in ("com.microsoft", "local") if f"{domain}." in graph)
    ir_version = 8 if opset > 14 else 7 if opset > 10 else 4
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}{imports}]> g {graph}')
    model.graph.name = folder.name
    model.graph.initializer.extend(numpy_helper.from_array(draw(v, rng, 0.5), k) for k, v in weights.items())
    feeds = [{} for _ in runs]
    for run, feed in zip(runs, feeds):
        for value in model.graph.input:
            declared = value.type.tensor_type
            given = run.get(value.name)
            if given is None:
                given = tuple(run[dim.dim_param] if dim.dim_param else dim.dim_value for dim in declared.shape.dim)
            feed[value.name] = draw(given, rng).astype(helper.tensor_dtype_to_np_dtype(declared.elem_type))
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True).graph
    known = {value.name: value.type for value in [*inferred.output, *inferred.value_info] if value.HasField("type")}
    for output in model.graph.output:
        if not output.HasField("type"):
            output.type.CopyFrom(known[output.name])
    onnx.checker.check_model(model, full_check=True)
    if edit:
        edit(model)
    (folder / "weights.bin").unlink(missing_ok=True)  # onnx will not overwrite external data
    write_case(folder, model, feeds, **settings)
