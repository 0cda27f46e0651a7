"""Warns of what goes wrong if an app runs a file in half precision that was not written for it."""

from __future__ import annotations

import math

from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.guards.sums import LONGEST_HALF_RUN
from onnx2mnn.transforms.backend.half.ranges import is_large_constant
from onnx2mnn.transforms.ir import ops


def note_half_precision_risks(context: Compilation) -> None:
    """Note the ops that are known to go wrong in half precision, in a file that is not written for it."""
    for op in context.graph.walk() if not context.target.is_half else ():
        prim = op.prim
        if isinstance(prim, ops.GridSample) and not context.target.is_gpu and op.inputs[0].rank == 4:
            context.needs_float32("a fault in ARM's GridSample", op.origin.node)
        elif isinstance(prim, ops.Pool) and prim.name == "average" and math.prod(prim.kernel or ()) > LONGEST_HALF_RUN:
            context.needs_float32("a mean of many values", op.origin.node)
        elif isinstance(prim, ops.Add | ops.Sub | ops.Mul | ops.Div) and any(map(is_large_constant, op.inputs)):
            context.needs_float32("a constant beyond 65,504", op.origin.node)
