"""Seeing through the ops with which one of our files tests its inputs' shapes, and their NaN and infinities."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import TypeVar

from onnx2mnn.schema.metadata import metadata_of
from onnx2mnn.schema.naming import ALARM, CHECKED, RESHAPED
from onnx2mnn.schema.net import Net, Op, Subgraph, state_tensors
from onnx2mnn.schema.table import changed

G = TypeVar("G", Net, Subgraph)
_PASS_ALARMS_ON = "Cast", "ConvertTensor", "Reshape", "Squeeze", "Unsqueeze"


def without_alarms(net: Net) -> Net:
    """The net that computes the same on valid inputs, and has none of those ops. Its tensors keep their numbers."""
    return net if metadata_of(net) is None else _without(net, ALARM)


def without_shape_checks(net: Net) -> Net:
    """The same for a net that cannot be resized, and that still tests its inputs' values."""
    return _without(net, CHECKED)


def _without(net: Net, prefix: str) -> Net:
    inputs = {net.tensors[index] for op in net.ops if op.type == "Input" for index in op.outputs or ()}
    outputs = set(net.output_names)
    indices = [index for index, name in enumerate(net.tensors) if name in outputs]
    subgraphs = [_bypassed(graph, prefix, graph.outputs or (), ()) for graph in net.subgraphs]
    return changed(_bypassed(net, prefix, indices, inputs | outputs), subgraphs=subgraphs)


def _bypassed(graph: G, prefix: str, outputs: Iterable[int], ports: Container[str]) -> G:
    """An op that takes in an alarm only passes its other operand on, so that operand's producer takes its place."""
    names = enumerate(graph.tensors)
    alarms = {index for index, name in names if name.removeprefix(RESHAPED).startswith(prefix) and name not in ports}
    if not alarms:
        return graph
    for op in graph.ops:
        if op.type in _PASS_ALARMS_ON and op.inputs and len(op.inputs) == 1 and op.inputs[0] in alarms:
            alarms.update(op.outputs or ())
    ops: list[Op] = [_as_copy(op, alarms) for op in graph.ops]
    outputs = list(outputs)
    renamed: dict[int, int] = {}
    fixed: list[int] = [*outputs, *(index for op in ops if op.type == "Input" for index in op.outputs or ())]
    fixed += [index for op in graph.ops if op.type == "Identity" for index in op.outputs or ()]  # such as a draw
    fixed += [info.index for info in graph.tensor_infos]
    for old, op in zip(graph.ops, ops):
        if op is not old and op.inputs and op.outputs:
            pairs = (op.inputs[0], op.outputs[0]), (op.outputs[0], op.inputs[0])
            for dropped, stays in pairs:
                if graph.tensors[dropped].startswith("~") and dropped not in (*renamed, *renamed.values(), *fixed):
                    renamed[dropped] = renamed.get(stays, stays)
                    break
    needed, kept = {*outputs, *state_tensors(graph.ops)}, []
    for op in reversed([_renamed(op, renamed) for op in ops]):
        is_bypassed = op.type == "Identity" and op.inputs == op.outputs
        if op.type == "Input" or not (is_bypassed or needed.isdisjoint(op.outputs or ())):
            needed.update(op.inputs or ())
            kept.append(op)
    return changed(graph, ops=kept[::-1])


def _as_copy(op: Op, alarms: Container[int]) -> Op:
    operands = [index for index in op.inputs or () if index not in alarms]
    is_mark = op.type == "BinaryOp" and len(operands) == 1 and len(op.inputs or ()) == 2
    return changed(op, type="Identity", main=None, inputs=operands) if is_mark else op


def _renamed(op: Op, renamed: dict[int, int]) -> Op:
    if renamed.keys().isdisjoint([*(op.inputs or ()), *(op.outputs or ())]):
        return op
    inputs, outputs = ([renamed.get(index, index) for index in indices or ()] for indices in (op.inputs, op.outputs))
    return changed(op, inputs=inputs, outputs=outputs)
