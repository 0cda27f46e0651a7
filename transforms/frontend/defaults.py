"""Tells the inputs that have a default value from the weights that an exporter has merely listed as inputs."""

from __future__ import annotations

import math

from onnx import ModelProto, NodeProto, TensorProto

from onnx2mnn.onnx_graphs import all_nodes

_LAYERS = "Conv", "ConvTranspose", "Gemm", "MatMul", "Normalization", "LSTM", "GRU", "RNN", "PRelu", "Integer", "Linear"
"""The ends of the names of the operators whose constant operands are weights."""
_COMPARISONS = "Greater", "GreaterOrEqual", "Less", "LessOrEqual"
_SETTINGS_OF = *_COMPARISONS, "Add", "Sub", "Mul", "Div", "NonMaxSuppression", "TopK"
_MOST_SETTINGS = 4
"""A model that lists more single numbers than this has had its constants turned into initializers."""


def find_optional_inputs(model: ModelProto) -> set[str]:
    """Return the names of the initializers that an app may override.

    Where most weights are listed, the exporter has listed everything. Only a few single numbers, such as a threshold or
    a temperature, are then taken for settings: a weight that can be fed would lose its kernel.
    """
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    listed = {item.name for item in model.graph.input if item.name in stored}
    if not listed or model.ir_version < 4:  # before that, every initializer had to be an input too
        return set()
    readers: dict[str, list[NodeProto]] = {}
    for node in all_nodes(model.graph.node):
        for name in stored.keys() & set(node.input):
            readers.setdefault(name, []).append(node)
    weights = {name for name, nodes in readers.items() if any(_is_weight(stored[name], node) for node in nodes)}
    if 2 * len(weights & listed) <= len(weights):
        return listed
    single = {name for name in listed - weights if math.prod(stored[name].dims) == 1}
    settings = {name for name in single if all(node.op_type in _SETTINGS_OF for node in readers.get(name, ()))}
    return settings if len(settings) <= _MOST_SETTINGS else set()


def _is_weight(tensor: TensorProto, node: NodeProto) -> bool:
    is_table = node.op_type == "Gather" and node.input[0] == tensor.name and len(tensor.dims) > 1
    return is_table or node.op_type.endswith(_LAYERS) or node.domain == "com.microsoft"
