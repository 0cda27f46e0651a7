"""Carries the fault of an integer or a boolean out of a branch or a loop, in a float that travels beside it.

A test for NaN cannot leave the subgraph that it is made in, and an integer has no value to spare. So the subgraph gets
one more result, a *witness*: a float of the same shape, which is marked with NaN like every float that leaves.
"""

from __future__ import annotations

from onnx2mnn.transforms.backend.alarms.hidden_rows import build_row_tests
from onnx2mnn.transforms.backend.alarms.taint import Taints, Witness
from onnx2mnn.transforms.ir import Builder, Op, Value, ops
from onnx2mnn.transforms.ir.builder.control import reconnect
from onnx2mnn.transforms.ir.dtypes import FLOAT32


def follow_taints(b: Builder) -> Taints:
    """Return the taints of the builder's graph, after adding the witnesses that they call for."""
    witnesses: dict[Value, Witness] = {}
    with Builder(b.context, b.graph) as own:  # `b` would reuse these ops for marks that come before them
        row_tests = build_row_tests(own)
    while (taints := Taints(b.graph, witnesses, row_tests)).unwitnessed:
        _add_witnesses(b, taints.unwitnessed, witnesses)
    return taints


def _add_witnesses(b: Builder, wanted: dict[Value, bool], witnesses: dict[Value, Witness]) -> None:
    """Give a witness to each of the `wanted` results, which are mapped to whether they come from a layer."""
    old, b.graph.ops = b.graph.ops, []
    for op in old:
        inner = [Builder(b.context, graph, b) for graph in op.prim.graphs]
        for builder in inner:
            with builder:
                _add_witnesses(builder, wanted, witnesses)
        for y in [y for y in op.outputs if y in wanted]:
            b.context.origin = op.origin
            op = _add_witness(b, inner, op, y, wanted[y], witnesses)
        b.graph.ops.append(op)


def _add_witness(
    b: Builder, inner: list[Builder], op: Op, y: Value, is_deep: bool, witnesses: dict[Value, Witness]
) -> Op:
    """Return a copy of a branch or a loop that has a witness right after its result `y`."""
    at, inputs, outputs = op.outputs.index(y), list(op.inputs), list(op.outputs)
    is_loop = isinstance(op.prim, ops.Loop)
    for builder in inner:
        with builder:
            leaving = builder.graph.outputs
            witness = _copy_as_float(builder, leaving[at + is_loop])
            if is_loop and not leaving[0].const:  # the condition decides which iteration's value leaves
                witness += _copy_as_float(builder, leaving[0])
            leaving.insert(at + is_loop + 1, witness)
    if is_loop and 2 + at < len(inputs):
        carried = inner[0].graph.inputs
        inputs.insert(3 + at, _copy_as_float(b, inputs[2 + at]))
        carried.insert(3 + at, Value(FLOAT32, carried[2 + at].shape))
        witnesses[carried[2 + at]] = Witness(carried[3 + at], is_deep)
    outputs.insert(at + 1, Value(FLOAT32, y.shape))
    witnesses[y] = Witness(outputs[at + 1], is_deep)
    return reconnect(op, inputs, outputs)


def _copy_as_float(b: Builder, x: Value) -> Value:
    """Build a float that depends on `x`, has its shape, and fits half precision."""
    return b.apply(ops.Sign(), b.cast(x, FLOAT32))
