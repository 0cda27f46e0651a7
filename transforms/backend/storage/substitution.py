"""Lists the weights that a search may round, and puts the plan's rounded ones in their place.

Those are codes or halves, which later passes keep as small as the weights that a model brings in these forms.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from onnx2mnn.schema.lazy import Lazy
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.kernels import int8
from onnx2mnn.transforms.backend.plan import Substitute, WeightUse
from onnx2mnn.transforms.backend.storage import recipes
from onnx2mnn.transforms.backend.storage.gpu_codes import NO_LIMITS, CodeLimits, find_code_limits
from onnx2mnn.transforms.backend.storage.weights import SMALLEST_KERNEL, is_large, is_weight
from onnx2mnn.transforms.ir import Builder, Op, Value
from onnx2mnn.transforms.ir.ops import Conv, Gather, Grid
from onnx2mnn.transforms.ir.rewriting import Rewrite, Sweep


class FloatWeight(NamedTuple):
    """A float weight that may be stored in less space, with the first node that reads it."""

    node: str
    data: Lazy
    uses: list[WeightUse]
    conv: Conv | None
    """The convolution whose kernel it is."""
    is_table: bool
    """Whether its rows are gathered, as those of an embedding are."""
    int8_saving: float | None
    """The instructions that the int8 kernel saves for each multiply-add, if it can run the convolution."""
    limits: CodeLimits


def list_weights(context: Compilation) -> list[FloatWeight]:
    """List the float weights in graph order. A constant that is used as two kinds of kernel is two weights."""
    users: dict[tuple[Value, object], list[Op]] = defaultdict(list)
    for op in context.graph.walk():
        for x in dict.fromkeys(op.inputs):
            if x.const is None or not x.is_float or not is_weight(op.origin, x.const) or recipes.as_codes(x.const):
                continue
            if isinstance(op.prim, Conv) and _is_kernel(op, x):
                users[x, (op.prim.group, op.prim.transposed)].append(op)
            elif is_large(x) and not isinstance(op.prim, Conv):
                users[x, None].append(op)
    b, main, weights = Builder(context, context.graph), set(context.graph.ops), []
    for (x, _), ops in users.items():
        assert x.const
        conv = ops[0].prim if isinstance(ops[0].prim, Conv) else None
        is_table = all(isinstance(op.prim, Gather) and op.inputs[2].scalar == 0 for op in ops)
        suits_int8 = bool(conv and ops[0] in main and int8.suits_kernel(b, conv, x))
        saving = int8.estimate_saving(b, ops[0].outputs[0]) if suits_int8 else None
        uses = [WeightUse(x.id, op.outputs[0].id) for op in ops]
        limits = find_code_limits(b, conv, x) if conv else NO_LIMITS
        weights.append(FloatWeight(ops[0].origin.node, x.const, uses, conv, is_table, saving, limits))
    return weights


def _is_kernel(op: Op, x: Value) -> bool:
    return x is op.inputs[1] and op.inputs[2].const is not None and (x.size or 0) >= SMALLEST_KERNEL


def substitute_weights(context: Compilation) -> None:
    b, grids = Builder(context, context.graph), dict[Value, tuple[Grid, Grid]]()
    for use, substitute in context.plan.substitutes.items():
        weight, y = context.values[use.weight], context.values[use.result]
        assert y.op
        _replace_weight(b, y.op, weight, substitute)
        if substitute.grids:
            grids[y] = substitute.grids
    if grids:
        in_int8 = Rewrite("int8", Conv, lambda b, y: int8.convolve_in_int8(b, y, *grids[y]) if y in grids else None)
        Sweep([in_int8], Counter())(context)


def _replace_weight(b: Builder, op: Op, weight: Value, substitute: Substitute) -> None:
    new = b.const(substitute.data, weight.dtype)
    op.inputs[:] = [new if x is weight else x for x in op.inputs]
    if substitute.bias_shift is not None:
        op.inputs[2] = b.const((op.inputs[2].array() + substitute.bias_shift).astype(np.float32), weight.dtype)
