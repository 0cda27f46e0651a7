"""Removes the alarms: the ops with which a converted file tests for wrong shapes, NaN and infinity."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import TypeVar

from onnx2mnn.schema.metadata import metadata_of
from onnx2mnn.schema.naming import ALARM, CHECKED, RESHAPED
from onnx2mnn.schema.net import Net, Op, Subgraph, state_tensors
from onnx2mnn.schema.table import changed

G = TypeVar("G", Net, Subgraph)
_PASS_ALARMS_ON = "Cast", "ConvertTensor", "Identity", "Reshape", "Squeeze", "Unsqueeze"


def without_alarms(net: Net) -> Net:
    """Return a net that has no alarms, and computes the same on valid inputs. Its tensors keep their numbers."""
    return net if metadata_of(net) is None else _remove_alarms(net, ALARM)


def without_shape_checks(net: Net) -> Net:
    """Return a net that no longer tests its inputs' shapes but still tests their values.

    It is for a net that cannot be resized.
    """
    return _remove_alarms(net, CHECKED)


def _remove_alarms(net: Net, prefix: str) -> Net:
    inputs = {net.tensors[index] for op in net.ops if op.type == "Input" for index in op.outputs or ()}
    outputs = set(net.output_names)
    indices = [index for index, name in enumerate(net.tensors) if name in outputs]
    subgraphs = [_bypass_alarms(graph, prefix, graph.outputs or (), ()) for graph in net.subgraphs]
    return changed(_bypass_alarms(net, prefix, indices, inputs | outputs), subgraphs=subgraphs)


def _bypass_alarms(graph: G, prefix: str, outputs: Iterable[int], ports: Container[str]) -> G:
    """Remove the alarms of one graph.

    An op that takes in an alarm only passes its other operand on, so that operand's producer takes its place.
    """
    names = enumerate(graph.tensors)
    alarms = {index for index, name in names if name.removeprefix(RESHAPED).startswith(prefix) and name not in ports}
    if not alarms:
        return graph
    for op in graph.ops:
        if op.type in _PASS_ALARMS_ON and op.inputs and len(op.inputs) == 1 and op.inputs[0] in alarms:
            alarms.update(op.outputs or ())
    ops: list[Op] = [_replace_with_identity(op, alarms) for op in graph.ops]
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
    for op in reversed([_renumber_tensors(op, renamed) for op in ops]):
        is_bypassed = op.type == "Identity" and op.inputs == op.outputs
        if op.type == "Input" or not (is_bypassed or needed.isdisjoint(op.outputs or ())):
            needed.update(op.inputs or ())
            kept.append(op)
    return changed(graph, ops=kept[::-1])


def _replace_with_identity(op: Op, alarms: Container[int]) -> Op:
    operands = [index for index in op.inputs or () if index not in alarms]
    is_mark = op.type == "BinaryOp" and len(operands) == 1 and len(op.inputs or ()) == 2
    return changed(op, type="Identity", main=None, inputs=operands) if is_mark else op


def _renumber_tensors(op: Op, renamed: dict[int, int]) -> Op:
    if renamed.keys().isdisjoint([*(op.inputs or ()), *(op.outputs or ())]):
        return op
    inputs, outputs = ([renamed.get(index, index) for index in indices or ()] for indices in (op.inputs, op.outputs))
    return changed(op, inputs=inputs, outputs=outputs)
