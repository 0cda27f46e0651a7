"""Chooses the kernels of a language model: the fused ones of MNN 3.6.1, or what 3.6.0 has in their place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.ir import Builder, Graph, Op, Value, has_one_use, ops, rewrite
from onnx2mnn.transforms.ir.rewriting import Sweep, prune

FUSED_SINCE = (3, 6, 1)
"""The first release that has RoPE, `MUL_SILU`, and attention and norms on packed rows."""


def is_for_engine(graph: Graph) -> bool:
    return any(isinstance(op.prim, ops.CachedAttention) for op in graph.ops)


def choose_engine_kernels(context: Compilation) -> None:
    if context.target.release < FUSED_SINCE:
        Sweep([_spell_rotary_rows, _attend_unpacked], Counter())(context)
    else:
        Sweep([_normalize_packed, _fuse_gate], Counter())(context)
        prune(context.graph)
        _fuse_sums_into_norms(context.graph)


def _are_rows(*values: Value) -> bool:
    return all(x.shape == values[0].shape and x.shape and x.shape[2:] == (1, 1) and not x.const for x in values)


@rewrite(ops.LayerNorm)
def _normalize_packed(b: Builder, y: Value) -> Value | None:
    prim, (x, *affine) = y.prim_as(ops.LayerNorm), y.args
    if prim.count != 3 or not _are_rows(x):
        return None
    affine = affine or [b.const(np.full(x.length(1), number, np.float32)) for number in (1, 0)]
    return b.apply(ops.RowNorm(epsilon=prim.epsilon, rms=prim.rms), x, *affine)


@rewrite(ops.Mul)
def _fuse_gate(b: Builder, y: Value) -> Value | None:
    for gate, x in y.args, y.args[::-1]:
        if isinstance(gate.prim, ops.Silu) and has_one_use(gate) and _are_rows(x, gate):
            return b.apply(ops.MulSilu(), x, gate.args[0])
    return None


def _fuse_sums_into_norms(graph: Graph) -> None:
    """Make one op of each residual sum and a norm that reads it. It stands where the sum did."""
    fused = dict[Op, Op | None]()
    for op in graph.ops:
        match op.outputs[0]:
            case Value(ops.RowNorm(epsilon=epsilon, rms=rms), [Value(ops.Add(), terms) as total, *affine]) as y:
                if total.op and _are_rows(*terms) and terms[0] is not terms[1]:
                    prim, old = ops.AddRowNorm(epsilon=epsilon, rms=rms), total.op
                    fused |= {old: Op(prim, [*terms, *affine], [total, y], op.origin), op: None}
    graph.ops = [kept for op in graph.ops if (kept := fused.get(op, op))]


@rewrite(ops.RotaryRows)
def _spell_rotary_rows(b: Builder, y: Value) -> Sequence[Value]:
    prim, (q, k, *tables) = y.prim_as(ops.RotaryRows), y.args
    cos, sin = (b.reshape(table, [1, -1, 1, prim.turned]) for table in tables)
    half = prim.turned // 2
    signed = sin * b.const(np.repeat(np.array([-1, 1], np.float32), half))

    def rotate(rows: Value) -> Value:
        heads = b.reshape(rows, [1, -1, rows.length(1) // prim.width, prim.width])
        swapped = b.concat([b.take(heads, 3, half, half), b.take(heads, 3, 0, half)], 3)
        turned = b.take(heads, 3, 0, prim.turned) * cos + swapped * signed
        return b.concat([turned, b.take(heads, 3, prim.turned, prim.width - prim.turned)], 3)

    return rotate(q), rotate(k)


@rewrite(ops.CachedAttention)
def _attend_unpacked(b: Builder, y: Value) -> Value:
    q, k, v, mask = y.args
    rows = b.apply(ops.PlainCachedAttention(), q, k, b.reshape(v, [1, -1, k.length(2), k.length(3)]), mask)
    return b.reshape(rows, [-1, y.length(1), 1, 1])
