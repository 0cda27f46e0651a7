"""Keeps chosen tensors of a finished model in float32 while the rest runs in half precision.

The ARM backend declines an op whose result has a `quantInfo`, and the float32 backend then takes it. One of type float
selects no int8 kernel, so that such a *pin* changes nothing on other backends.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TypeVar

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.net import Net, Op, QuantInfo, Subgraph, TensorInfo, make_op, name_of
from onnx2mnn.schema.table import changed
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.plan import Pin

G = TypeVar("G", Net, Subgraph)


def find_float_tensors(context: Compilation, graph: Net | Subgraph) -> set[int]:
    """Find the float tensors of an emitted graph, with those that the emitter has added and that hold no value."""
    found = {index for value, index in context.tensors[name_of(graph)].items() if value.is_float}
    for op in graph.ops:
        if op.type in ("Cast", "Identity", "Reshape") and op.inputs and op.inputs[0] in found:
            is_narrowed = isinstance(op.main, params.Cast) and op.main.target != DataType.FLOAT
            found.update(() if is_narrowed else op.outputs or ())
    return found


def apply_pins(net: Net, pins: Collection[Pin]) -> Net:
    """Return a copy of `net` that has these pins. Its tensors keep their indices and names."""
    pinned = _pin_graph(net, [pin for pin in pins if not pin.graph])
    pinned.subgraphs = [_pin_graph(graph, [pin for pin in pins if pin.graph == graph.name]) for graph in net.subgraphs]
    pinned.tensor_count = len(pinned.tensors)
    return pinned


def _pin_graph(graph: G, pins: Collection[Pin]) -> G:
    earlier = {info.index for info in graph.tensor_infos if info.quant and info.quant.dtype == DataType.FLOAT}
    marked: list[int] = sorted(pin.tensor for pin in pins if not pin.through_cast and pin.tensor not in earlier)
    tensors, ops = list(graph.tensors), list[Op]()
    behind_casts = {pin.tensor for pin in pins if pin.through_cast}
    for op in graph.ops:
        ops.append(op)
        if moved := [index for index in op.outputs or () if index in behind_casts]:
            sources = {index: len(tensors) + number for number, index in enumerate(moved)}
            tensors += [f"~{source}{name_of(graph)}~float32" for source in sources.values()]
            marked += sources.values() if op.type != "Const" else ()
            ops[-1] = changed(op, outputs=[sources.get(index, index) for index in op.outputs or ()])
            ops += [make_copy_op(source, index, op.name) for index, source in sources.items()]
    return changed(graph, ops=ops, tensors=tensors, tensor_infos=[*graph.tensor_infos, *map(make_pin, marked)])


def make_pin(index: int) -> TensorInfo:
    return TensorInfo(index=index, quant=QuantInfo(scale=1.0, dtype=DataType.FLOAT))


def make_copy_op(source: int, result: int, node: str, is_float: bool = True) -> Op:
    """Make a `Cast` to the tensor's own type, which is a copy that always runs on the float32 backend."""
    table = params.Cast(target=DataType.FLOAT if is_float else DataType.INT32)
    return make_op("Cast", table, [source], [result], node)
