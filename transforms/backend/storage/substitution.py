"""The pass that offers each weight to the storage plan's `substitutes`, and puts what it gets in its place.

A search rounds the weights itself. What it gives back are codes or halves, which the later passes keep as small as
they keep the weights that a model brings in those forms.
"""

from __future__ import annotations

from collections import Counter, defaultdict

import numpy as np

from onnx2mnn.transforms.backend.kernels import int8
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.backend.storage.plan import StoragePlan, Substitute, Weight
from onnx2mnn.transforms.backend.storage.weights import SMALLEST_KERNEL, is_large, is_weight
from onnx2mnn.transforms.ir import Builder, Context, Op, Value
from onnx2mnn.transforms.ir.ops import Conv, Gather, Grid
from onnx2mnn.transforms.ir.rewriting import Rewrite, Sweep, prune


def substitute_weights(context: Context) -> None:
    if (substitutes := context.shared(StoragePlan).substitutes) is None:
        return
    prune(context.graph)
    b, main = Builder(context, context.graph), set(context.graph.ops)
    grids: dict[Value, tuple[Grid, Grid]] = {}
    for (value, _), users in _users(b).items():
        assert value.const
        first = users[0]
        conv = first.prim if _is_kernel(first, value) and isinstance(first.prim, Conv) else None
        is_table = all(isinstance(op.prim, Gather) and op.inputs[2].scalar == 0 for op in users)
        suits_int8 = bool(conv and first in main and int8.suits_kernel(b, conv, value))
        if substitute := substitutes(Weight(first.origin.node, value.const, conv, is_table, suits_int8)):
            for op in users:
                _put(b, op, value, substitute)
                if substitute.grids:
                    grids[op.outputs[0]] = substitute.grids
    if grids:
        in_int8 = Rewrite("int8", Conv, lambda b, y: int8.between_grids(b, y, *grids[y]) if y in grids else None)
        Sweep([in_int8], Counter())(context)


def _users(b: Builder) -> dict[tuple[Value, object], list[Op]]:
    """The ops that read each float weight. Those that take it as the same kind of kernel, or as no kernel, share it."""
    users: dict[tuple[Value, object], list[Op]] = defaultdict(list)
    for op in b.graph.walk():
        b.context.origin = op.origin
        for x in dict.fromkeys(op.inputs):
            if x.const is None or not x.is_float or not is_weight(b, x.const) or recipes.as_codes(x.const):
                continue
            if isinstance(op.prim, Conv) and _is_kernel(op, x):
                users[x, (op.prim.group, op.prim.transposed)].append(op)
            elif is_large(x) and not isinstance(op.prim, Conv):
                users[x, None].append(op)
    return users


def _is_kernel(op: Op, x: Value) -> bool:
    stored = isinstance(op.prim, Conv) and x is op.inputs[1] and op.inputs[2].const is not None
    return stored and (x.size or 0) >= SMALLEST_KERNEL


def _put(b: Builder, op: Op, weight: Value, substitute: Substitute) -> None:
    op.inputs[:] = [b.const(substitute.data, weight.dtype) if x is weight else x for x in op.inputs]
    if substitute.bias_shift is not None:
        op.inputs[2] = b.const((op.inputs[2].array() + substitute.bias_shift).astype(np.float32), weight.dtype)
