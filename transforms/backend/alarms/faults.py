"""Collects the `Check` ops of a graph, and builds the check of input shapes that every file has."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from onnx2mnn.transforms.ir import Builder, Graph, Op, Origin, Value, dims, ops
from onnx2mnn.transforms.ir.builder.control import reconnect
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32

_MOST_LISTED = 3


def fail_if(b: Builder, zero: Value, fault: Value, message: str) -> Value:
    """Pass `zero` through an op that fails if the scalar `fault` is true.

    The runtime prints its name, which is `message`.
    """
    origin, b.context.origin = b.context.origin, Origin(message)
    result = b.apply(ops.Fail(), zero, b.reshape(b.cast(fault, INT32), [1]) + 1)
    b.context.origin = origin
    return result


def join_messages(messages: Iterable[str], joint: str = ", or ") -> str:
    """Join the first few distinct messages, with an ellipsis for the rest."""
    distinct = list(dict.fromkeys(messages))
    return joint.join([*distinct[:_MOST_LISTED], *["..."] * (len(distinct) > _MOST_LISTED)])


def reduce_any(b: Builder, faults: Sequence[Value]) -> Value:
    """Build a scalar that says whether any element of these bool tensors is true."""
    large = [b.flatten(x) for x in faults if x.size != 1]
    scalars = [b.reshape(x, []) for x in faults if x.size == 1]
    if large:
        may_be_empty = all(dims.low(x.dims[0]) < 1 for x in large)
        joined = b.cast(b.concat([*large, *[b.const([False])] * may_be_empty], 0), INT32)
        scalars.append(b.reduce("sum", joined) > 0)  # a maximum of integers is undefined on OpenCL
    return functools.reduce(operator.or_, scalars, b.const(False))


def check_shapes(b: Builder, zero: Value, inputs: Sequence[Value]) -> Value:
    """Fail unless the inputs have their declared ranks and sizes. A scalar may be any tensor of one element."""
    if not (ranked := [x for x in inputs if x.shape is not None]):
        return zero
    shapes = (f"{x.name} [{','.join(str(size) for size in x.dims)}]" for x in ranked)
    message = f"an input does not have the shape that the model declares: {join_messages(shapes, ', ')}"
    b.context.origin = Origin(message)
    # With one more entry, the sizes of another rank cannot broadcast against the declared ones.
    as_vector = ops.Reshape(shape=(1,), zero_copies=True)
    actual = [b.apply(ops.Measure(), x if x.rank else b.apply(as_vector, x, b.vector([1]))) for x in ranked]
    declared = np.array([*(n if isinstance(n, int) else -1 for x in ranked for n in x.dims or (1,)), 0], np.int32)
    sizes = b.concat([*actual, b.const([0], INT32)], 0)
    fixed = sizes * b.const(declared >= 0, INT32) if (declared < 0).any() else sizes
    return fail_if(b, zero, reduce_any(b, [b.not_equal(fixed, b.const(np.maximum(declared, 0)))]), message)


def refuse_empty_vectors(b: Builder, zero: Value, inputs: Sequence[Value]) -> Value:
    """Fail if a float input with one axis is empty, which could crash OpenCL."""
    vectors = [x for x in inputs if x.is_float and len(x.shape or ()) == 1 and x.size is None and x.uses]
    if not vectors:
        return zero
    names = join_messages(x.name or "" for x in vectors)
    message = f"{names} is empty, which a float input with one axis may not be for the target gpu"
    b.context.origin = Origin(message)
    return fail_if(b, zero, reduce_any(b, [b.apply(ops.Measure(), x) < 1 for x in vectors]), message)


def take_checks(b: Builder, graph: Graph) -> list[tuple[Value, str]]:
    """Remove a graph's checks, and return their faults and messages. Those of a subgraph become one more result."""
    found, old, graph.ops = list[tuple[Value, str]](), graph.ops, []
    for op in old:
        if isinstance(op.prim, ops.Check):
            found.append((op.inputs[0], op.prim.message))
        elif any(isinstance(inner.prim, ops.Check) for body in op.prim.graphs for inner in body.walk()):
            b.context.origin = op.origin
            found.append(_pass_checks_out(b, op))
        else:
            graph.ops.append(op)
    return found


def _pass_checks_out(b: Builder, op: Op) -> tuple[Value, str]:
    """Give a branch or a loop one more result, which says whether a check inside it has failed."""
    is_loop, fault, messages = isinstance(op.prim, ops.Loop), Value(BOOL, ()), []
    at = len(op.inputs) - 2 if is_loop else len(op.outputs)
    for body in op.prim.graphs:
        with Builder(b.context, body, b) as inner:
            checks = take_checks(inner, body)
            earlier = [inner.input(BOOL, ())] if is_loop else []
            body.outputs.insert(at + is_loop, reduce_any(inner, [*earlier, *(fault for fault, _ in checks)]))
            messages += [message for _, message in checks]
    operands = [*op.inputs, *[b.const(False)] * is_loop]
    b.graph.ops.append(reconnect(op, operands, [*op.outputs[:at], fault, *op.outputs[at:]]))
    return fault, join_messages(messages)
