"""Upgrades a model of an opset below 7 to opset 7, the oldest that has rules.

onnx's version converter takes it as far as opset 6. The last step is ours, because there that converter changes values
(it ignores a broadcast's `axis` and PRelu's channel axis) and fails on any dynamic dimension.
"""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    checker,
    defs,
    helper,
    shape_inference,
    version_converter,
)

from onnx2mnn.converter.load.faults import ReadFault, describe_node
from onnx2mnn.converter.load.graphs import NameAllocator
from onnx2mnn.converter.load.opsets import read_imports
from onnx2mnn.onnx_graphs import all_graphs, all_nodes, subgraphs

OLDEST_OPSET = 7

_NEWER = "export the model again with a newer opset"
_ONNX_ERRORS = checker.ValidationError, defs.SchemaError, shape_inference.InferenceError, version_converter.ConvertError
_BROADCASTING = {"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"}
_HIDDEN = "onnx2mnn.hidden"
_KEEP_SHAPE = {
    *("Affine", "ImageScaler", "LayerNormalization", "MeanVarianceNormalization", "ParametricSoftplus", "Scale"),
    *("ScaledTanh", "ThresholdedRelu"),
}
_RETIRED = {
    **dict.fromkeys(_BROADCASTING, ("broadcast", "axis")),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), ("output_sequence",)),
    **dict.fromkeys(("BatchNormalization", "Dropout"), ("is_test",)),
    "Gemm": ("broadcast",),
    "Upsample": ("height_scale", "width_scale", "mode"),
}
_TYPES = {"height_scale": AttributeProto.FLOAT, "width_scale": AttributeProto.FLOAT, "mode": AttributeProto.STRING}


def upgrade_opset(model: ModelProto) -> ModelProto:
    """Return `model` itself, or its equivalent at `OLDEST_OPSET` if it is older."""
    opset = read_imports(model.opset_import).get("", OLDEST_OPSET)
    if opset >= OLDEST_OPSET:
        return model
    ir_version, model.ir_version = model.ir_version, 4  # from 4 on, an initializer need not be an input too
    for graph in all_graphs(model.graph):
        del graph.value_info[:]  # it may be stale
        for node in graph.node:
            if not node.domain and defs.has(node.op_type, opset):
                _check_arity(node, opset)
            elif not node.domain:  # onnx's converter stops at an operator that it does not know
                node.domain = _HIDDEN
    model.opset_import.append(helper.make_opsetid(_HIDDEN, 1))
    try:
        model = _infer_shapes(model if opset == 6 else _upgrade_to_opset_6(model))
    except (RuntimeError, ValueError, IndexError, *_ONNX_ERRORS) as error:
        detail = str(error).rsplit("failed: ", 1)[-1].strip()[:300]
        cause = f"it uses opset {opset}, and onnx could not raise it to a newer one ({detail})"
        raise ReadFault(cause, _NEWER) from None
    _upgrade_graph(model.graph, ChainMap(), NameAllocator(model.graph))
    model.ir_version = ir_version
    imports = read_imports(model.opset_import) | {"": OLDEST_OPSET}
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in imports.items() if entry[0] != _HIDDEN)
    return model


def _upgrade_to_opset_6(model: ModelProto) -> ModelProto:
    """Run onnx's converter, round two faults of its older releases.

    It forgets where external data is, so those tensors pass it as marks. It gives no dims to the shape of a Reshape.
    """
    external = [tensor for tensor in _list_tensors(model) if tensor.data_location == TensorProto.EXTERNAL]
    originals = {f"{_HIDDEN}{number}".encode(): copy.deepcopy(tensor) for number, tensor in enumerate(external)}
    for tensor, mark in zip(external, originals):
        tensor.ClearField("external_data")
        tensor.data_location, tensor.raw_data = TensorProto.DEFAULT, mark
    model = version_converter.convert_version(model, 6)
    for tensor in _list_tensors(model):
        if (original := originals.get(tensor.raw_data)) is not None:
            original.name = tensor.name
            tensor.CopyFrom(original)
    shapes = {node.input[1] for node in all_nodes(model.graph.node) if node.op_type == "Reshape" and node.input[1:]}
    for node in all_nodes(model.graph.node):
        if node.op_type == "Constant" and shapes.intersection(node.output) and _lacks_dims(node):
            node.attribute[0].t.dims[:] = [len(node.attribute[0].t.int64_data)]
    return model


def _lacks_dims(constant: NodeProto) -> bool:
    return any(item.t.int64_data and not item.t.dims for item in constant.attribute[:1])


def _list_tensors(model: ModelProto) -> list[TensorProto]:
    held = [item.t for node in all_nodes(model.graph.node) for item in node.attribute if item.HasField("t")]
    return [*held, *(tensor for graph in all_graphs(model.graph) for tensor in graph.initializer)]


def _infer_shapes(model: ModelProto) -> ModelProto:
    """Infer shapes, also past the withdrawn operators, and give the hidden nodes their domain back."""
    op_types = [node.op_type for node in all_nodes(model.graph.node)]
    for graph in all_graphs(model.graph):
        for node in graph.node:
            if node.domain == _HIDDEN and node.op_type in _KEEP_SHAPE and node.input and node.output:
                node.domain, node.op_type = "", "Identity"
            elif node.domain == _HIDDEN and node.op_type == "Crop" and node.output:
                graph.value_info.append(helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, [None] * 4))
    model = shape_inference.infer_shapes(model)
    for node, op_type in zip(all_nodes(model.graph.node), op_types):
        node.domain, node.op_type = "" if node.domain == _HIDDEN else node.domain, op_type
    return model


def _check_arity(node: NodeProto, opset: int) -> None:
    """Check the number of inputs and outputs, which onnx's native code takes for granted."""
    schema = defs.get_schema(node.op_type, opset)
    for names, least in (node.input, schema.min_input), (node.output, schema.min_output):
        if len(names) < least or not all(names[:least]):
            raise ReadFault(f"{describe_node(node)} lacks an input or output that opset {opset} requires")


def _upgrade_graph(graph: GraphProto, outer: ChainMap[str, int | None], names: NameAllocator) -> None:
    ranks = outer.new_child({name: None for node in graph.node for name in node.output})
    for value in *graph.input, *graph.value_info, *graph.output:
        tensor_type = value.type.tensor_type
        ranks[value.name] = len(tensor_type.shape.dim) if tensor_type.HasField("shape") else None
    ranks.update({tensor.name: len(tensor.dims) for tensor in graph.initializer})
    nodes: list[NodeProto] = []
    for node in graph.node:
        for subgraph in subgraphs(node):
            _upgrade_graph(subgraph, ranks, names)
        nodes += [node] if node.domain else _upgrade_node(node, ranks, names)
    del graph.node[:]
    graph.node.extend(nodes)


def _upgrade_node(node: NodeProto, ranks: ChainMap[str, int | None], names: NameAllocator) -> Iterator[NodeProto]:
    old = _take_retired(node)
    if old.get("is_test") == 0:
        raise ReadFault(f"{describe_node(node)} is in training mode (is_test=0)", "export the model in evaluation mode")
    if node.op_type == "Upsample":
        if not {"height_scale", "width_scale"} <= old.keys():
            raise ReadFault(f"{describe_node(node)} has no scales", _NEWER)
        scales = [1.0, 1.0, old["height_scale"], old["width_scale"]]
        mode = "linear" if old.get("mode") == b"bilinear" else old.get("mode", "nearest")
        node.attribute.extend([helper.make_attribute("scales", scales), helper.make_attribute("mode", mode)])
    elif node.op_type == "PRelu" and ranks.get(node.input[1]) in (1, None) and ranks.get(node.input[0]) not in (0, 1):
        yield from _align(node, 1, ranks, names)
    elif old.get("broadcast") and "axis" in old:
        yield from _align(node, old["axis"], ranks, names)
    yield node


def _take_retired(node: NodeProto) -> dict[str, Any]:
    """Remove the attributes that opset 7 no longer has, and return their values."""
    taken = {}
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        if attribute.name in _RETIRED.get(node.op_type, ()):
            if attribute.type != _TYPES.get(attribute.name, AttributeProto.INT):
                raise ReadFault(f"the attribute {attribute.name} of {describe_node(node)} has the wrong type")
            taken[attribute.name] = helper.get_attribute_value(attribute)
            del node.attribute[index]
    return taken


def _align(node: NodeProto, axis: int, ranks: ChainMap[str, int | None], names: NameAllocator) -> Iterator[NodeProto]:
    """Give the second input trailing axes, so that its first one lies at `axis` of the first input."""
    which = describe_node(node)
    full, own = (ranks.get(name) for name in node.input[:2])
    if full is None or own is None:
        raise ReadFault(f"{which} broadcasts as before opset 7, and the ranks of its inputs are unknown", _NEWER)
    if not 0 <= axis <= full - own:
        raise ReadFault(f"{which} cannot broadcast a tensor of rank {own} at axis {axis} of one of rank {full}")
    if own and (axes := list(range(own, full - axis))):
        aligned = names.allocate(f"{node.input[1]}/aligned")
        yield helper.make_node("Unsqueeze", [node.input[1]], [aligned], node.name, axes=axes)
        node.input[1] = aligned
