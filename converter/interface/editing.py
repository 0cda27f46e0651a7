"""Edits the inputs of a loaded ONNX model.

Everything after that sees an ordinary model, so the compiler, the samples, the searches and `verify` need not know.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import GraphProto, TensorShapeProto, ValueInfoProto

from onnx2mnn.converter.load import LoadedModel
from onnx2mnn.converter.load.graphs import list_required_inputs
from onnx2mnn.errors import UsageError, did_you_mean, printable
from onnx2mnn.onnx_graphs import all_graphs, read_declared_dims
from onnx2mnn.option import Shapes, need
from onnx2mnn.transforms.frontend.defaults import find_optional_inputs


def edit_inputs(model: LoadedModel, shapes: Shapes | None, images: Mapping[str, Any] | None) -> None:
    """Give the model's inputs these `shapes`, and then make those in `images` take pixels."""
    graph = model.proto.graph
    inputs = {info.name: info for info in list_required_inputs(graph)}
    optional = find_optional_inputs(model.proto) if shapes else set()
    resizable = inputs | {info.name: info for info in graph.input if info.name in optional}
    for name, shape in (shapes or {}).items():
        if _set_sizes(find_port(resizable, name, "input"), shape):
            _forget_sizes(graph)
            model.is_edited = True
    for name, table in (images or {}).items():
        from onnx2mnn.converter.interface.pixels import take_pixels  # few conversions need what it imports

        take_pixels(model.proto, find_port(inputs, name, "input"), table)
        model.is_edited = True


def find_port(ports: Mapping[str, ValueInfoProto], name: str, kind: str) -> ValueInfoProto:
    if name not in ports:
        raise UsageError(printable(f"the model has no {kind} named '{name}'{did_you_mean(name, ports)}"))
    return ports[name]


def _set_sizes(info: ValueInfoProto, shape: Sequence[int]) -> bool:
    """Declare an input's sizes, but for those that are -1. Return whether that has replaced a declared one."""
    if not info.type.HasField("tensor_type"):
        return False  # the front end refuses it
    own, declared = read_declared_dims(info), info.type.tensor_type.shape
    need(
        own is None or len(own) == len(shape),
        f"the shape {list(shape)} does not fit input '{info.name}', which is {own}",
    )
    if own is None:
        declared.CopyFrom(TensorShapeProto(dim=[TensorShapeProto.Dimension() for _ in shape]))
    for dim, size in zip(declared.dim, shape):
        if size >= 0:
            dim.dim_value = size
    return any(isinstance(old, int) and new not in (old, -1) for old, new in zip(own or (), shape))


def _forget_sizes(graph: GraphProto) -> None:
    """Drop the sizes that an exporter has noted for computed values, since they were those of other inputs."""
    for at, inner in enumerate(all_graphs(graph)):
        inner.ClearField("value_info")
        for info in (*inner.output, *(inner.input if at else ())):
            for dim in info.type.tensor_type.shape.dim:
                dim.ClearField("dim_value")
