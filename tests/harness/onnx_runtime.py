"""ONNX Runtime, on one thread and with its graph optimisations off, so that it runs the model as written."""

import onnxruntime

from tests.harness.child import ChildFailed, call_in_child


def run_onnxruntime(model, data_sets):
    """The outputs, by name, for each of `data_sets`. `model` is a ModelProto or its bytes."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model if isinstance(model, bytes) else model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, feeds))) for feeds in data_sets]


def try_onnxruntime(model, data_sets):
    """The same outputs, or else a string that says what went wrong. It runs in a child, since it may crash."""
    try:
        return call_in_child("onnxruntime", _outputs_or_error, model.SerializeToString(), data_sets, quiet=True)
    except ChildFailed as failure:
        return str(failure)


def _outputs_or_error(model, data_sets):
    try:
        return run_onnxruntime(model, data_sets)
    except Exception as error:
        return str(error)
