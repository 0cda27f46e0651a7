"""The promise of `docs/limits.md` as rules: what a node may take, and what a model may take and give."""

import math

import numpy as np
from onnx import helper

from tests.fuzz.tensors import (
    ACTIVATIONS,
    COMPARISONS,
    DETERMINED,
    DOUBLE,
    HALF,
    LAYERS,
    MOVES,
    RECURRENT,
    compute,
    finite_peak,
    ops,
    require,
    tensor_of,
)

ARITHMETIC = ops("Add Sub Mul Div")
SUMS = ops("ReduceSum ReduceMean ReduceL1 GlobalAveragePool")
RANKINGS = ops("ArgMax ArgMin TopK")
# The operators that have a promised result on each kind of extreme operand.
TAKE_OVERFLOWS = MOVES | COMPARISONS | ARITHMETIC | ops("Neg Floor Ceil Round")
TAKE_HUGE = DETERMINED | COMPARISONS | ARITHMETIC | SUMS | RANKINGS
TAKE_HUGE |= ops("Softmax LogSoftmax Sigmoid Tanh Exp Sqrt Log GridSample")
TAKE_NAN = TAKE_HUGE - RANKINGS - {"GridSample"} | ACTIVATIONS | LAYERS - RECURRENT  # ONNX Runtime drops it there
TAKE_NAN |= ops("Sin Cos Pow PRelu Reciprocal ReduceProd ReduceL2 ReduceSumSquare ReduceLogSumExp")
TAKE_INFINITY = TAKE_NAN | RANKINGS
TAKE_HALVES = MOVES | COMPARISONS | {"Cast"}
HUGE = 1e6
"""Beyond it, most operators could overflow or underflow in one order of evaluation and not in another."""
LEAST_DOUBLE, GREATEST_DOUBLE = 1e-20, 1e25
"""Between these, both halves of a pair of floats are far inside float32's range."""

MAY_OVERFLOW = ops("""Add Sub Mul Sum ReduceSum ReduceL1 ReduceSumSquare ReduceProd CumSum MatMul Gemm Einsum Range Pow
    ScatterND ScatterElements""")
# ONNX Runtime takes these through doubles, or saturates, so it cannot judge what is beyond 2^53.
THROUGH_DOUBLES = ops("ReduceSum ReduceMean ReduceL1 ReduceSumSquare ReduceProd")
TAKE_INDICES = ops("Slice Gather GatherElements GatherND Reshape Expand Tile")
PLAIN = ACTIVATIONS | ARITHMETIC | ops("MatMul Gemm Conv ConvTranspose GlobalAveragePool")


def check_input(x):
    require(x.data.dtype not in (HALF, DOUBLE) and _fits_int32(x))


def may_be_output(y):
    """Whether the interface has a type for it, and the converter will not refuse it as a hash that cannot fit."""
    dtype = y.data.dtype
    refused = y.hashed and not y.bounded and dtype in (np.int64, np.uint32, np.uint64)
    return dtype not in (HALF, DOUBLE) and _fits_int32(y) and not refused


def _fits_int32(x):
    return x.data.dtype.kind == "f" or x.peak < 2**31 or (x.peak == 2**31 and x.data.max() < 2**31)


def check_operands(node, inputs):
    op = "Sum" if "reduction" in node.attributes else node.op
    for x in inputs:
        require(x.data.dtype != HALF or op in TAKE_HALVES)
        if x.data.dtype.kind == "f" and not x.peak <= HUGE:
            _check_extremes(op, x)
    if op in LAYERS:  # a weight meets the zeros of the padding in one kernel and not in another
        require(op in ("MatMul", "Gemm") or all(math.isfinite(x.peak) for x in inputs[1:]))
    if op in ("Mul", "PRelu", "MatMul", "Gemm", "ReduceProd") and not all(math.isfinite(x.peak) for x in inputs):
        require(all(x.exact or x.data.all() for x in inputs))  # infinity times what may or may not round to 0
    elif op == "ReduceProd" and inputs[0].data.dtype.kind == "f" and not inputs[0].data.all():
        # ONNX fixes no order, and the product is NaN if it overflows before it meets the zero.
        growth = np.maximum(np.abs(inputs[0].data), 1)
        require(np.isfinite(compute(node, [growth, *(x.data for x in inputs[1:])])[0]).all())
    elif op in ("Div", "Mod", "Reciprocal"):
        _check_divisor(op, inputs[0], inputs[-1])
        if op == "Mod" and inputs[0].data.dtype == DOUBLE and not inputs[0].exact:  # 44 bits leave such a rest no digit
            require(not (np.abs(inputs[0].data) > 2.0**44 * np.abs(inputs[1].data)).any())
    elif op == "Cast":
        _check_cast(inputs[0], helper.tensor_dtype_to_np_dtype(node.attributes["to"]))
    elif op == "Concat":  # the standard wants equal sizes of an empty operand too, though ONNX Runtime does not look
        require(len({tuple(np.delete(x.data.shape, node.attributes["axis"])) for x in inputs}) == 1)
    elif op == "Reshape":
        x, target = inputs
        require(node.attributes.get("allowzero") or target.source == "constant" or target.data.all() or x.data.size)
    elif op == "OneHot":
        require(_fits_int32(inputs[0]))
    elif op == "BitShift":
        require(inputs[1].peak < 8 * inputs[0].data.itemsize)
    elif op.startswith("Scatter"):
        require(_are_distinct(node, *(x.data for x in inputs[:2])))
    if op in RANKINGS and inputs[0].data.dtype == DOUBLE:
        values = np.unique(inputs[0].data)
        require(not np.isclose(values[1:], values[:-1], rtol=2.0**-43, atol=0).any())
    if op == "Equal" and inputs[0].data.dtype == DOUBLE:  # numbers that differ only beyond 44 bits count as equal
        a, b = (x.data for x in inputs)
        require(not ((a != b) & np.isclose(a, b, rtol=2.0**-43, atol=0)).any())
    if op in COMPARISONS or op in ("Add", "Sub", "Min", "Max", "Clip"):
        require(not _shows_a_wide_input(op, inputs))


def _check_extremes(op, x):
    peak = finite_peak(x)
    require(peak <= HUGE or op in TAKE_HUGE or x.data.dtype == DOUBLE)
    if op in SUMS and peak > HUGE:
        require(np.abs(x.data[np.isfinite(x.data)]).sum(dtype=DOUBLE) < 1e38)
    if not math.isfinite(x.peak):
        require(op in (TAKE_OVERFLOWS if x.overflowed else TAKE_NAN if math.isnan(x.peak) else TAKE_INFINITY))


def _check_divisor(op, x, divisor):
    if x.data.dtype.kind != "f":
        require(divisor.data.all() and not (x.peak >= 2**63 and x.data.dtype.kind == "i"))
    elif not divisor.data.all():
        # The sign of a computed zero is not promised, and it decides the sign of any quotient but 0 / 0.
        require(op != "Mod" and divisor.exact)
        require(divisor.source == "input" or (op == "Div" and x.exact and _zero_wherever(x.data, divisor.data)))


def _zero_wherever(x, divisor):
    return x.shape == divisor.shape and not x[divisor == 0].any()


def _check_cast(x, dtype):
    if dtype == HALF:  # the last bit of the operand could move the result by a thousandth
        require(x.exact and x.data.dtype != DOUBLE and x.spoiled is None)
    elif x.data.dtype.kind == "f" and dtype.kind in "iu" and x.data.size:
        require(np.iinfo(dtype).min <= float(x.data.min()) and x.peak < np.iinfo(dtype).max)


def _shows_a_wide_input(op, inputs):
    """Whether an input is measured against a constant beyond int32, for which the model is refused."""
    wide = [x for x in inputs if x.origin == "constant" and x.data.dtype.kind != "f" and x.peak >= 2**31]
    return any(op != "Add" or x.data.min() < 0 for x in wide) and any(x.origin == "input" for x in inputs)


def _are_distinct(node, data, indices):
    """Whether a scatter writes each place once. ONNX does not say which of two writes wins."""
    if not indices.size:
        return True
    if node.op == "ScatterND":
        places = (indices % data.shape[: indices.shape[-1]]).reshape(-1, indices.shape[-1])
        return len(np.unique(places, axis=0)) == len(places)
    axis = node.attributes["axis"]
    return np.diff(np.sort(indices % max(data.shape[axis], 1), axis), axis=axis).all()


def check_results(node, inputs, outputs, static):
    """`static` says whether the shape of the first operand is declared."""
    y = outputs[0]
    if any(x.spoiled is not None for x in inputs) and node.op not in ("Shape", "Size"):
        tests_a_product = node.op == "IsNaN" and inputs[0].source == "product"
        require(tests_a_product or all(z.data.dtype.kind == "f" for z in outputs))
    if "MaxPool" in node.op and not math.isfinite(y.peak):  # ONNX Runtime may give the lowest float for -inf
        require(not np.isneginf(y.data).any())
    if y.data.dtype == DOUBLE:
        sizes = np.abs(y.data[np.isfinite(y.data) & (y.data != 0)])
        require(sizes.min(initial=1) > LEAST_DOUBLE and sizes.max(initial=1) < GREATEST_DOUBLE)
    elif y.data.dtype == np.int32 and node.op != "Cast":  # narrower and wider types wrap, but this one must not
        require(y.peak < 2**31 - 1 and (node.op not in MAY_OVERFLOW or _true_peak(node, inputs) < 2**31 - 1))
    elif y.data.dtype.kind in "iu" and y.data.itemsize >= 4:
        if node.op in THROUGH_DOUBLES or node.attributes.get("fmod"):
            require(max(x.peak for x in inputs) < 2**53 and (node.op == "Mod" or _true_peak(node, inputs) < 2**53))
        if node.op == "ReduceMean":
            require(inputs[0].peak * inputs[0].data.size < 2**53)
        elif node.op == "ReduceProd" and not (static or inputs[0].source == "shape"):
            require(_true_peak(node, inputs) < 2**31 - 1)


def _true_peak(node, inputs):
    """The largest magnitude that the result would have if nothing wrapped."""
    if node.op not in ("ReduceProd", "Pow") and all(x.peak <= 500 for x in inputs):
        return 0
    operands = [x.data for x in inputs]
    widened = (0, 2) if node.op.startswith("Scatter") else range(len(operands))
    for index in (0,) if node.op.startswith(("Reduce", "CumSum")) else widened:
        operands[index] = operands[index].astype(DOUBLE)
    return tensor_of(compute(node, operands)[0]).peak


def with_history(node, inputs, y):
    """The result `y`, with the facts that it inherits from the operands."""
    op = node.op
    if op in ("Shape", "Size"):
        return y._replace(source="shape", origin="constant")
    values = inputs[:1] if op in TAKE_INDICES else inputs
    origins = {x.origin for x in values}
    is_input = "input" in origins and (op in DETERMINED or _changes_nothing(op, inputs))
    is_constant = origins == {"constant"} or _picks_a_wide_constant(op, inputs, y)
    origin = "constant" if is_constant else "input" if is_input else "node"
    batched = op in PLAIN and _keeps_samples_apart(node, inputs, y)
    hashed = any(x.hashed for x in values) or _is_long_shift(node, inputs)
    return y._replace(
        source=_source(op, inputs),
        origin=origin,
        overflowed=not math.isfinite(y.peak) and _has_overflowed(op, inputs, y),
        layered=op in LAYERS or any(x.layered for x in inputs),
        batched=batched,
        spoiled=_spoiled(op, inputs, batched) if y.data.dtype.kind == "f" else None,
        hashed=hashed or (origin == "constant" and not _fits_int32(y)),
        bounded=_is_bounded(op, inputs),
    )


def _picks_a_wide_constant(op, inputs, y):
    """Whether it is a maximum or a minimum that the converter may fold to its operand beyond int32."""
    wide = (x for x in inputs if x.origin == "constant" and not _fits_int32(x))
    return op in ("Min", "Max") and any((x.data == y.data).all() for x in wide)


def _changes_nothing(op, inputs):
    """Whether it is arithmetic such as `x - 0`, which the converter sees through."""
    neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}.get(op)
    return neutral is not None and any(x.origin != "input" and (x.data == neutral).all() for x in inputs)


def _source(op, inputs):
    if op in ("Floor", "Ceil", "Round") or (op == "Cast" and inputs[0].data.dtype.kind != "f"):
        return "rounding"
    products_only = all(x.spoiled is None or x.source == "product" for x in inputs)
    continues = op in ACTIVATIONS and inputs[0].source == "product"
    return "product" if products_only and (op in LAYERS or continues) else "node"


def _has_overflowed(op, inputs, y):
    if any(x.overflowed for x in inputs):
        return True
    if op in DETERMINED or op in ("Log", "Sqrt"):
        return False
    if op in ("Div", "Reciprocal") and not inputs[-1].data.all():
        return finite_peak(inputs[0]) > HUGE
    return all(math.isfinite(x.peak) for x in inputs) or (op == "Exp" and finite_peak(inputs[0]) > 80)


def _keeps_samples_apart(node, inputs, y):
    x, *others = inputs
    if not x.batched or x.data.ndim < 2 or y.data.ndim != x.data.ndim or node.attributes.get("transA"):
        return False
    most_axes = 6 if "Conv" in node.op else 2 if node.op in LAYERS else x.data.ndim - 1
    return all(z.source == "constant" and z.data.ndim <= most_axes for z in others)


def _spoiled(op, inputs, batched):
    x, enters = inputs[0], op in LAYERS and not all(math.isfinite(x.peak) for x in inputs)
    if not enters and all(x.spoiled is None for x in inputs):
        return None
    if not batched or not all(math.isfinite(z.peak) for z in inputs[1:]):
        return np.array(True)
    dirty = enters & ~np.isfinite(x.data).all(tuple(range(1, x.data.ndim)))
    return dirty if x.spoiled is None else dirty | x.spoiled


def _is_long_shift(node, inputs):
    return node.attributes.get("direction") == "LEFT" and (inputs[1].source != "constant" or inputs[1].peak >= 31)


def _is_bounded(op, inputs):
    limits = inputs[1:]
    if op not in ("Mod", "BitwiseAnd", "Clip") or len(limits) != 1 + (op == "Clip"):
        return False
    return all(x.source == "constant" and x.peak < 2**31 and (op == "Clip" or (x.data >= 0).all()) for x in limits)
