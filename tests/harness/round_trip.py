"""Convert a case's .mnn file back to ONNX, and compare what that gives with the case's outputs."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import onnx2mnn
from tests.harness.folders import MISMATCH, difference, read_tensors

REFUSED, UNLOADABLE = 4, 5  # exit statuses of the step back


def _with_numpy_ports(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's Python API carries only NumPy's own types, so the others are cast at the model's edge."""
    graph = model.graph
    for position, port in enumerate([*graph.input, *graph.output]):
        tensor = port.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.isbuiltin != 1:
            inner, own = port.name, tensor.elem_type
            port.name = f"{inner} (cast)"
            tensor.elem_type = onnx.TensorProto.FLOAT if "float" in dtype.name else onnx.TensorProto.INT32
            if position < len(graph.input):
                unsaturated = {"saturate": 0} if "float8" in dtype.name else {}
                graph.node.insert(0, helper.make_node("Cast", [port.name], [inner], to=own, **unsaturated))
            else:
                graph.node.append(helper.make_node("Cast", [inner], [port.name], to=tensor.elem_type))
    return model


def runner_of(path: Path, optimise: bool = True):
    """A function from feeds to outputs, and whether it is ONNX Runtime."""
    import onnxruntime

    model = onnx.load(path, load_external_data=False)
    ports = [*model.graph.input, *model.graph.output]
    dtypes = {port.name: helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type) for port in ports}
    inputs, outputs = [port.name for port in model.graph.input], [port.name for port in model.graph.output]
    exotic = any(dtype.isbuiltin != 1 for dtype in dtypes.values())
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            _with_numpy_ports(model).SerializeToString() if exotic else path, options
        )
    except Exception:
        if not exotic:
            raise
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(str(path))
        return lambda feeds: dict(zip(outputs, evaluator.run(None, {name: feeds[name] for name in inputs}))), False
    del model

    def run(feeds):
        given = {}
        for name, port in zip(inputs, session.get_inputs()):
            dtype = dtypes[name] if port.name == name else np.float32 if "float" in port.type else np.int32
            if feeds[name].dtype.kind in "iu" and dtype == np.int32:  # as an app feeds MNN
                feeds[name] = np.clip(feeds[name].astype(np.float64), -(2**31), 2**31 - 1)
            given[port.name] = np.asarray(feeds[name]).astype(dtype)
        with np.errstate(all="ignore"):
            return {name: y.astype(dtypes[name]) for name, y in zip(outputs, session.run(None, given))}

    return run, True


def _types(graph: onnx.GraphProto) -> dict[str, int]:
    return {port.name: port.type.tensor_type.elem_type for port in [*graph.input, *graph.output]}


def come_back(
    case: Path, converted: Path, settings: dict, opset: int | None = None, ours: bool = True, optimise: bool = True
) -> int:
    """Convert `converted` to ONNX beside it, and compare. Returns 0, `REFUSED`, `UNLOADABLE` or `MISMATCH`."""
    try:
        path = onnx2mnn.to_onnx(converted, converted.with_name("back.onnx"), opset=opset).path
    except onnx2mnn.RefusedError as refused:
        print(f"{refused.problems[0].operator}: {refused.problems[0].cause}")
        return REFUSED
    onnx.checker.check_model(path, full_check=True)
    if ours:
        declared = _types(onnx.load(case / "model.onnx", load_external_data=False).graph)
        kept = _types(onnx.load(path, load_external_data=False).graph)
        if changed := [name for name, kind in kept.items() if declared.get(name, kind) not in (0, kind)]:
            print(f"the type of {changed[0]} has changed")
            return MISMATCH
    run, on_runtime = runner_of(path, optimise)
    for data_set in sorted(case.glob("test_data_set_*")):
        results = run(dict(read_tensors(data_set, "input")))
        for name, want in read_tensors(data_set, "output"):
            if problem := difference(results[name], want, settings):
                print(f"{data_set.name} {name}: {problem}")
                return MISMATCH
    return 0 if on_runtime else UNLOADABLE
