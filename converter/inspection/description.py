"""Describes what a model of either format holds, as plain data. No weight is read."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, TensorProto, ValueInfoProto, helper

from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.load import LoadedModel, load
from onnx2mnn.converter.load.graphs import list_required_inputs
from onnx2mnn.converter.load.kinds import is_mnn
from onnx2mnn.converter.reports.json_report import make_report
from onnx2mnn.onnx_graphs import all_graphs, all_nodes, read_declared_dims
from onnx2mnn.schema import params, sniff
from onnx2mnn.schema.decode import weight_bits
from onnx2mnn.schema.enums import Usage
from onnx2mnn.schema.file import ModelFile, read_model
from onnx2mnn.schema.metadata import KEY, Port, metadata_of, properties_of
from onnx2mnn.schema.modules import first_split
from onnx2mnn.schema.naming import node_label, operator_label, weights_of
from onnx2mnn.schema.net import Blob, Net, Op, Subgraph, all_ops, external_places
from onnx2mnn.schema.table import Table

FORMAT_VERSION = 1

Facts = dict[str, Any]

_MNN_TYPES = {"FLOAT": "float32", "HALF": "float16", "DOUBLE": "float64"}
_ONNX_TYPES = {"FLOAT": "float32", "DOUBLE": "float64"}
_LONGEST_VECTOR = 16


def inspect(model: StrPath) -> Facts:
    """Return what `onnx2mnn inspect --json` prints about an ONNX or .mnn file."""
    path = as_path(model, "the model")
    sniff.require_file(path)
    return make_report(FORMAT_VERSION, {"model": str(path), **_describe_file(path)})


def _describe_file(path: Path) -> Facts:
    """Describe a model of either format, which is told by its contents, or else by its suffix."""
    if is_mnn(path):
        file = read_model(path)
        with file.blamed():
            return _describe_mnn(file)
    with load(path) as model:
        return _describe_onnx(model)


def _rank_totals(counts: Iterable[tuple[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for name, count in counts:
        total[name] += count
    return dict(sorted((+total).items(), key=lambda item: (-item[1], item[0])))


def _describe_onnx(model: LoadedModel) -> Facts:
    proto, graph = model.proto, model.proto.graph
    nodes = list(all_nodes(graph.node))
    tensors = [tensor for inner in all_graphs(graph) for tensor in inner.initializer]
    tensors += [a.t for node in nodes for a in node.attribute if a.type == AttributeProto.TENSOR]
    return {
        "kind": "onnx",
        "bytes": model.nbytes,
        "writer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "ir_version": proto.ir_version,
        "opsets": {entry.domain or "ai.onnx": entry.version for entry in proto.opset_import},
        "inputs": [_describe_onnx_port(info) for info in list_required_inputs(graph)],
        "outputs": [_describe_onnx_port(info) for info in graph.output],
        "op_counts": _rank_totals((operator_label(node.domain, node.op_type), 1) for node in nodes),
        "weight_bytes": _rank_totals((_name_onnx_type(x.data_type), _count_onnx_bytes(x)) for x in tensors),
        "metadata": {item.key: item.value for item in proto.metadata_props},
        "graph": _describe_onnx_graph(graph),
    }


def _name_onnx_type(code: int) -> str:
    name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else f"type {code}"
    return _ONNX_TYPES.get(name, name.lower())


def _count_onnx_bytes(tensor: TensorProto) -> int:
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    bits = re.search(r"\d+", _name_onnx_type(tensor.data_type))  # every name but bool's has its width
    return -(-math.prod(tensor.dims) * (int(bits[0]) if bits else 8) // 8)


def _describe_onnx_port(info: ValueInfoProto) -> Facts:
    if not info.type.HasField("tensor_type"):
        kind = (info.type.WhichOneof("value") or "undefined").removesuffix("_type")
        return {"name": info.name, "type": kind, "shape": None}
    kind = _name_onnx_type(info.type.tensor_type.elem_type)
    return {"name": info.name, "type": kind, "shape": read_declared_dims(info)}


def _describe_onnx_graph(graph: GraphProto) -> Facts:
    nodes = [
        {
            "name": node_label(node),
            "op": operator_label(node.domain, node.op_type),
            "inputs": node.input[:],
            "outputs": node.output[:],
            "attributes": {a.name: _describe_onnx_value(helper.get_attribute_value(a)) for a in node.attribute},
        }
        for node in graph.node
    ]
    return {
        "name": graph.name,
        "inputs": [info.name for info in graph.input],
        "outputs": [info.name for info in graph.output],
        "constants": {tensor.name: _describe_onnx_value(tensor) for tensor in graph.initializer},
        "nodes": nodes,
    }


def _describe_onnx_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_describe_onnx_value(item) for item in value]
    if isinstance(value, GraphProto):
        return _describe_onnx_graph(value)
    if isinstance(value, TensorProto):
        return {"type": _name_onnx_type(value.data_type), "shape": value.dims[:]}
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, int | float | None) else str(value)


def _describe_mnn(file: ModelFile) -> Facts:
    net, ours = file.net, metadata_of(file.net)
    ops = all_ops(net)
    inputs = [_describe_mnn_input(net, op) for op in net.ops if op.type == "Input" and op.outputs]
    read = {index for op in net.ops for index in op.inputs or ()}
    names = net.output_names or [net.tensors[i] for op in net.ops for i in op.outputs or () if i not in read]
    outputs = [{"name": name, "type": None, "shape": None} for name in names]
    optional = [
        {"name": port.name, "type": "float32" if port.is_float else "int32", "layout": "NCHW"}
        for port in (ours.optional if ours else ())
    ]
    weight_bytes = (pair for op in ops for pair in _count_mnn_bytes(op.main, _name_weight_type(op, file)))
    images = (ours.options.get("image_inputs") or {}) if ours else {}
    inputs = [port | {"pixels": images[port["name"]]["format"]} if port["name"] in images else port for port in inputs]
    version = net.extra_info.version if net.extra_info else ""
    return {
        "kind": "mnn",
        "bytes": file.nbytes,
        "writer": f"onnx2mnn {ours.version}" if ours else f"MNN {version}".strip(),
        "runtime_version": version,
        "biz_code": net.biz_code,
        "options": ours.options if ours else {},
        "needs_module_api": first_split(net.ops) is not None,
        "static": net.usage == Usage.INFERENCE_STATIC,
        "oldest_runtime": ".".join(version.split(".")[:2]) if ours else None,
        "target": (ours.options.get("target") or "cpu") if ours else None,
        "precision": ours.precision if ours else None,
        "weight_file": weights_of(file.path).name if external_places(net) else None,
        "inputs": _add_declarations(inputs, ours.inputs if ours else ()),
        "optional_inputs": _add_declarations(optional, ours.optional if ours else ()),
        "seed": ours.seed_input if ours else None,
        "state": [{"output": x.output, "input": x.input, "start": list(x.start)} for x in (ours.state if ours else ())],
        "outputs": _add_declarations(outputs, ours.outputs if ours else ()),
        "op_counts": _rank_totals((op.type, 1) for op in ops if op.type not in ("Const", "Input")),
        "weight_bytes": _rank_totals(weight_bytes),
        "metadata": {key: text for key, text in properties_of(net).items() if key != KEY},
        "graph": _describe_mnn_graph(net) | {"inputs": [port["name"] for port in inputs], "outputs": list(names)},
        "subgraphs": [_describe_mnn_graph(graph) for graph in net.subgraphs],
    }


def _name_mnn_type(dtype: object) -> str:
    name = str(getattr(dtype, "name", dtype))
    return _MNN_TYPES.get(name, name.lower())


def _describe_mnn_input(net: Net, op: Op) -> Facts:
    table = op.main if isinstance(op.main, params.Input) else params.Input()
    shape = [size if size >= 0 else None for size in table.dims or ()]
    name, layout = net.tensors[(op.outputs or [0])[0]], getattr(table.layout, "name", str(table.layout))
    return {"name": name, "type": _name_mnn_type(table.dtype), "shape": shape, "layout": layout}


def _add_declarations(ports: list[Facts], declared: Iterable[Port]) -> list[Facts]:
    """Describe inputs or outputs with the dimension names and ONNX types that our metadata has kept."""
    known = {port.name: {"shape": port.shape, "onnx_type": _name_onnx_type(port.onnx_type)} for port in declared}
    return [port | known.get(port["name"], {}) for port in ports]


def _name_weight_type(op: Op, file: ModelFile) -> str | None:
    """Return the type that an op's raw bytes stand for."""
    if isinstance(op.main, params.Conv):
        bits = weight_bits(op.main, file)
        return f"{'float' if bits > 8 else 'int'}{bits}"
    return _name_mnn_type(op.main.dtype) if isinstance(op.main, Blob) else None


def _count_mnn_bytes(table: object, stands_for: str | None) -> Iterator[tuple[str, int]]:
    """Yield the bytes that an op's table holds or refers to, by type."""
    for name, value in vars(table).items() if isinstance(table, Table) else ():
        if name == "external" and value:
            yield from zip([stands_for or "float32", *["float32"] * len(value)], value[1:])
        elif isinstance(value, np.ndarray):
            yield (stands_for if name in ("buffer", "uint8s") else None) or value.dtype.name, value.nbytes
        else:
            for item in value if isinstance(value, list | tuple) else [value]:
                yield from _count_mnn_bytes(item, stands_for)


def _describe_mnn_graph(graph: Net | Subgraph) -> Facts:
    def names(indices: Iterable[int] | None) -> list[str]:
        return [graph.tensors[index] if index >= 0 else "" for index in indices or ()]

    nodes = [
        {
            "name": op.name,
            "op": op.type,
            "inputs": names(op.inputs),
            "outputs": names(op.outputs),
            "attributes": _describe_mnn_value(op.main) or {},
        }
        for op in graph.ops
    ]
    if isinstance(graph, Net):
        return {"name": "", "nodes": nodes}
    return {"name": graph.name, "inputs": names(graph.inputs), "outputs": names(graph.outputs), "nodes": nodes}


def _describe_mnn_value(value: Any) -> Any:
    if isinstance(value, Table):
        return {name: _describe_mnn_value(item) for name, item in vars(value).items()}
    if isinstance(value, np.ndarray):
        return value.tolist() if value.size <= _LONGEST_VECTOR else {"type": value.dtype.name, "shape": [value.size]}
    if isinstance(value, list | tuple):
        return [_describe_mnn_value(item) for item in value]
    return value.name if isinstance(value, Enum) else value
