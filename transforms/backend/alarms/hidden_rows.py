"""Finds the rows of a Softmax that an infinite mask hides wholly. ONNX makes them NaN, and the runtime does not.

They are found from the mask, which is smaller than the scores, and which all layers of attention share.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnx2mnn.transforms.backend.guards.specials import needs_nan_rows
from onnx2mnn.transforms.ir import Builder, Op, Value, dims, has_one_use, ops
from onnx2mnn.transforms.ir.facts import may
from onnx2mnn.transforms.ir.graph import May

HIDDEN_ROWS = "hidden-rows"
"""Among the `guarded` of a Softmax, this says that such rows have been dealt with."""


def build_row_tests(b: Builder) -> dict[Value, Value]:
    """Map each Softmax that only products read to a tensor of its rank, which is NaN for a hidden row and else 0."""
    tests: dict[Value, Value] = {}
    old, b.graph.ops = b.graph.ops, []
    for op in old:
        for graph in op.prim.graphs:
            with Builder(b.context, graph, b) as inner:
                tests |= build_row_tests(inner)
        if isinstance(op.prim, ops.Softmax) and not (op.prim.has_no_masked_rows or HIDDEN_ROWS in op.prim.guarded):
            (logits,), (y,) = op.inputs, op.outputs
            if not needs_nan_rows(y) and _may_be_infinite(logits):
                b.context.origin = op.origin
                tests[y] = _test_rows(b, logits, op.prim.axis)
        elif isinstance(op.prim, ops.Where):
            for weights in _find_weights_filled_again(op):
                tests.pop(weights, None)
        b.graph.ops.append(op)
    return tests


def _find_weights_filled_again(where: Op) -> Iterator[Value]:
    """Yield each Softmax whose masked entries this op replaces, by the condition that had masked their scores."""
    for at in 1, 2:
        match where.inputs[at]:
            case Value(ops.Softmax(), [Value(ops.Where(), masking)]) as weights if has_one_use(weights):
                if masking[0] is where.inputs[0] and not _may_be_infinite(masking[at]):
                    yield weights


def _may_be_infinite(x: Value) -> bool:
    return bool(may(x) & (May.INFINITE | May.RAW))


def _test_rows(b: Builder, logits: Value, axis: int) -> Value:
    mask = _isolate_mask(b, logits)
    is_ranked = logits.shape is not None and mask.shape is not None
    mask = b.unsqueeze(mask, *range(logits.rank - mask.rank)) if is_ranked else logits
    top = b.reduce("max", mask, axis, keep=True)
    if logits.shape is None or dims.low(logits.shape[axis]) < 1:  # a product over no keys is 0
        top = b.where(b.value(b.dim(logits, axis)) > 0, top, 0)
    return top - top


def _isolate_mask(b: Builder, x: Value) -> Value:
    """Build a tensor that broadcasts to `x` and has its infinities, without the terms that are finite."""
    if not _may_be_infinite(x):
        return b.const(0, x.dtype)
    match x:
        case Value(ops.Add(), terms):
            masks = [_isolate_mask(b, term) for term in terms if _may_be_infinite(term)]
            return sum(masks[1:], masks[0]) if masks else x
        case Value(ops.Mul(), [scaled, factor]) if (factor.scalar or 0) > 0 and not _may_be_infinite(factor):
            return _isolate_mask(b, scaled)
        case Value(ops.Assume(), [same]):
            return _isolate_mask(b, same)
        case Value(ops.Where(), [condition, *choices]):
            return b.where(condition, *(_isolate_mask(b, choice) for choice in choices))
    return x
