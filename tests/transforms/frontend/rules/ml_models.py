"""Models of one ai.onnx.ml node, whose attributes are too long for the text syntax."""

import numpy as np
from onnx import ValueInfoProto, helper

from tests.support import assert_converts

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def ml_model(op_type, *inputs, version=3, **attributes):
    """The inputs have the types and shapes of the arrays `inputs`, and a matrix has any number of rows."""
    infos = [
        helper.make_tensor_value_info(
            f"x{i}", helper.np_dtype_to_tensor_dtype(x.dtype), ["N", *x.shape[1:]] if x.ndim == 2 else x.shape
        )
        for i, x in enumerate(inputs)
    ]
    outputs = ["label", "scores"] if op_type.endswith("Classifier") else ["y"]
    attributes = {name: x.ravel().tolist() if isinstance(x, np.ndarray) else x for name, x in attributes.items()}
    node = helper.make_node(op_type, [info.name for info in infos], outputs, "ml", domain="ai.onnx.ml", **attributes)
    graph = helper.make_graph([node], "g", infos, [ValueInfoProto(name=name) for name in outputs])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("ai.onnx.ml", version)])


def assert_ml(op_type, *inputs, rtol=None, atol=None, **attributes):
    """The node gives ONNX Runtime's values on `inputs`, and then on their first rows."""
    model = ml_model(op_type, *inputs, **attributes)
    runs = [{f"x{i}": x[:rows] if x.ndim == 2 else x for i, x in enumerate(inputs)} for rows in (None, 1)]
    return assert_converts(model, *runs, rtol=rtol, atol=atol)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
