"""Notes on the edges of the promise that no guard closes at a fair cost."""

from __future__ import annotations

import math

from onnx2mnn.transforms.backend.guards.sums import LONGEST_HALF_RUN
from onnx2mnn.transforms.backend.half.ranges import is_large_constant
from onnx2mnn.transforms.backend.target import Target, arm_fp16
from onnx2mnn.transforms.ir import Context, ops
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May


def note_infinite_products(context: Context) -> None:
    """The kernels of products clamp their results, and multiply the padding of their tiles by the operands."""
    text = "an infinity may reach a product or a convolution, where the runtime can give NaN or a finite number instead"
    for op in context.graph.walk():
        if isinstance(op.prim, ops.MatMul | ops.Conv | ops.CodedConv):
            small = [x for x in op.inputs if not x.const or x.const.size <= 4096]
            if any(May.INFINITE in may(x) for x in small):
                context.note("precision", text, op.origin.node)


def note_half_precision_risks(context: Context) -> None:
    """Note the ops that are known to go wrong in half precision, in a file that is not written for it."""
    for op in context.graph.walk() if not arm_fp16(context.shared(Target)) else ():
        prim = op.prim
        if isinstance(prim, ops.GridSample) and op.inputs[0].rank == 4:
            context.needs_float32("a fault in ARM's GridSample", op.origin.node)
        elif isinstance(prim, ops.Pool) and prim.name == "average" and math.prod(prim.kernel or ()) > LONGEST_HALF_RUN:
            context.needs_float32("a mean of many values", op.origin.node)
        elif isinstance(prim, ops.Add | ops.Sub | ops.Mul | ops.Div) and any(map(is_large_constant, op.inputs)):
            context.needs_float32("a constant beyond 65,504", op.origin.node)
