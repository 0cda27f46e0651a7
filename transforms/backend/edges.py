"""Notes on the edges of the promise that no guard closes at a fair cost."""

from __future__ import annotations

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
