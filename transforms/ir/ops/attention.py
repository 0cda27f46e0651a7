"""Defines attention and rotary embeddings, on [batch, heads, positions, head size]. The back end spells them out."""

from __future__ import annotations

from onnx2mnn.transforms.ir.graph import Value
from onnx2mnn.transforms.ir.ops.inference import SameShape, broadcast_shapes, common_size
from onnx2mnn.transforms.ir.primitive import Primitive
from onnx2mnn.transforms.ir.refusal import require


class Attention(Primitive):
    """Computes scaled dot-product attention, in which each head of keys and values serves a run of query heads.

    Operands: q, k, v, a bias if `has_bias`, and perhaps a sink: the score, by head, of one more key that has no value.
    Results: the output, and then the scores as multiplied, as capped, as biased and as weights.
    """

    scale: float | None = None
    softcap: float = 0.0
    has_bias: bool = False
    may_hide_all: bool = False
    """Whether a query for which the bias is -inf throughout gives zeros."""

    def infer(self, q: Value, k: Value, v: Value, *others: Value) -> list[Value]:
        (*outer, depth), scores = q.dims, (*q.dims[:3], k.dims[2])
        for groups in k.dims[1], v.dims[1]:
            if isinstance(groups, int):
                fits = groups > 0 and (not isinstance(outer[1], int) or outer[1] % groups == 0)
                require(fits, f"the sizes do not fit {groups} heads")
        common_size(depth, k.dims[3])
        common_size(k.dims[2], v.dims[2])
        broadcast_shapes(scores, others[0].shape if self.has_bias else ())
        return [Value(q.dtype, shape) for shape in [(*outer, v.dims[3]), *[scores] * 4]]


class Rotary(SameShape):
    """Applies a rotary embedding to each head. Operands: x, and cos and sin as [batch, positions, pairs].

    A fourth operand is how many entries are turned, if the tables hold more pairs than that.
    """

    interleaved: bool
    """Whether a pair is two neighbours, and not an entry from each half."""
