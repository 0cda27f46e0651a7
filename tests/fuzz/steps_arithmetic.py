"""Steps that compute: elementwise operators, masks, reductions and products."""

import numpy as np

from tests.fuzz.growing import BOOL, FLOAT, INT32, INT64, NARROW, counts, eighths, spread, step
from tests.fuzz.tensors import require

ACTIVATIONS = """Relu Relu Relu Sigmoid Tanh Exp Exp Neg Abs Erf Softplus Elu LeakyRelu HardSigmoid HardSwish Gelu Mish
    Sin Softsign"""
COMPARISONS = "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"


def _is_wide(x):
    """Whether ONNX Runtime has kernels for all arithmetic on its type."""
    return x.dtype.itemsize >= 4


@step(5)
def activation(g):
    x, kind = g.take(), g.pick(*ACTIVATIONS.split(), "Clip", "Clip", "Log", "Sqrt", "Pow", "silu")
    if kind == "Clip":
        return g.op(kind, x, *g.pick((0.0, 6.0), (-1.0, 1.0), (None, 0.5), (0.0, None)))
    if kind in ("Log", "Sqrt"):
        return g.op(kind, g.op(g.pick("Abs", "Relu"), x))
    if kind == "Pow":
        return g.op(kind, x, g.pick(2.0, 3.0))
    return g.op("Mul", x, g.op("Sigmoid", x)) if kind == "silu" else g.op(kind, x)


@step(6)
def arithmetic(g):
    x, kind = g.take(), g.pick("Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min")
    return g.op(kind, *g.shuffled([x, g.partner(x)]))


@step(2)
def by_feature(g):
    """Combine a value with a constant that has one entry for each feature, as a bias or a bound has."""
    x = g.take(ranks=range(1, 5), layout=lambda rank: [*(g.size() for _ in range(rank - 1)), g.channels])
    return g.op(g.pick("Add", "Mul", "Max", "Min"), x, g.data([x.length(-1)], constant=1))


@step(5)
def integer_arithmetic(g):
    x = g.take("iiiu")
    kind = g.pick("Add", "Sub", "Mul", "Mul", "Max", "Min", "Div", "Mod", "Abs", "Neg", "Sign", "Clip", "bits")
    if kind in ("Abs", "Neg", "Sign"):
        require(kind != "Neg" or x.dtype.kind == "i")
        return g.op(kind, x)
    if kind in ("Div", "Mod"):
        divisors = [1, 2, 3, 7, 100, *[-2, -3] * (x.dtype.kind == "i")]
        divisor = g.operand(
            g.broadcasting(x.dims), lambda shape: np.asarray(g.numbers.choice(divisors, shape), x.dtype)
        )
        return g.op(kind, x, divisor, fmod=g.pick(0, 1) if kind == "Mod" else None)
    require(x.dtype.itemsize != 2 or kind not in ("Max", "Min", "Clip"))
    if kind == "Clip":
        return g.op(
            kind, x, *(np.array(n, x.dtype) for n in (g.pick(0, 2), min(g.pick(5, 2**24 + 1), np.iinfo(x.dtype).max)))
        )
    kind = g.pick("BitwiseAnd", "BitwiseOr", "BitwiseXor") if kind == "bits" else kind
    return g.op(kind, *g.shuffled([x, g.partner(x)]))


@step(4)
def comparison(g):
    x = g.take("fffi", exact=True)
    if x.dtype == FLOAT and g.chance(0.1):
        return g.op(g.pick("IsNaN", "IsInf"), x)
    require(x.dtype == FLOAT or _is_wide(x))
    return g.op(g.pick(*COMPARISONS), *g.shuffled([x, g.partner(x, exact=True)]))


@step(2)
def all_pairs(g):
    """Combine each element of one value with each of another, so that both operands broadcast."""
    x = g.take("ffi", range(1, 4))
    z = g.take(x.dtype.kind, (1, 2))
    require(x.dtype == z.dtype and _is_wide(x))
    kind = g.pick("Add", "Mul", "Max", *COMPARISONS * (x.exact and z.exact))
    return g.op(kind, *g.shuffled([g.op("Unsqueeze", x, list(range(-z.rank, 0))), z]))


@step(1)
def logic(g):
    x = g.take("b")
    return g.op("Not", x) if g.chance(0.3) else g.op(g.pick("And", "Or", "Xor"), x, g.partner(x))


def _multiples(g, factor):
    """Whole multiples of `factor`, counted by a sum, a product or a convolution."""
    length, how = g.pick(2, 4, 16), g.pick("ReduceSum", "MatMul", "Conv")
    hits = g.data([g.size(), length, length], style=counts, constant=0)
    if how == "ReduceSum":
        return g.op(how, g.op("Mul", hits, factor), [g.axis(hits)])
    return g.op(how, hits, np.full((length, g.pick(1, 4)) if how == "MatMul" else (1, length, g.pick(1, 2)), factor))


@step(3)
def rounding(g):
    """An operator with jumps, which may follow a division: its quotient must be exact where it is whole."""
    x = g.take(exact=True)
    if g.chance():
        divisor = float(g.pick(3, 7, 25, 41, 47, 55, 61, 255))
        x = g.op("Div", x if g.chance(0.2) else _multiples(g, divisor), divisor)
    kind = g.pick("Floor", "Ceil", "Round", "Round", "Sign", "Cast", "compare")
    if kind == "compare":
        return g.op(g.pick(*COMPARISONS), x, g.pick(0.0, 1.0, -1.0))
    return g.cast(x, g.pick(INT64, INT32)) if kind == "Cast" else g.op(kind, x)


@step(2)
def whole_statistic(g):
    """Round a mean, or a weighted count of neighbours, whose true value is often whole."""
    if g.chance():
        dims, axis = [g.pick(3, 7, 41, 47, 55, 61), g.pick(1, 4, 8)], g.pick(0, 0, 1)
        x = g.operand(dims, lambda shape: np.float32(np.broadcast_to(g.numbers.integers(-2, 3, shape[1]), shape)), 0)
        y = g.op("ReduceMean", g.op("Transpose", x) if axis else x, [axis])
    else:
        channels, side, kernel = g.pick(1, 8, 16, 16), g.pick(6, 12, 18, 18), g.pick(2, 3, 3, 5)
        x = g.data([1, channels, side, side], g.pick(BOOL, FLOAT), constant=0)
        weight = np.float32(g.numbers.integers(0, 3, (channels, channels, kernel, kernel)))
        y = g.op("Conv", g.cast(x, FLOAT) if x.dtype == BOOL else g.op("Round", x), weight)
    require(y.exact)
    return g.op(g.pick("Floor", "Ceil"), y) if g.chance(0.7) else g.cast(y, INT32)


@step(1)
def ask_for_nan(g):
    """Make NaN inside the model, pass it through another operator, and ask where it is."""
    y = g.op(g.pick("Sqrt", "Log"), g.take(exact=True, finite=True))
    return g.op("IsNaN", g.op(g.pick("Relu", "Tanh", "Sigmoid", "Abs", "Exp", "Neg", "Floor"), y))


@step(1)
def remainder(g):
    x = g.take(exact=True) if g.chance() else g.data([g.size(), g.size()], style=spread, constant=0)
    divisor = g.operand(g.broadcasting(x.dims), lambda shape: np.float32(g.numbers.choice([-3, 0.5, 2, 7], shape)))
    flooring = g.chance(0.3)
    y = g.op("Mod", x, divisor, fmod=int(not flooring))
    g.opset = 29 if flooring else g.opset  # the first opset that has a flooring remainder of floats
    return y


@step(3)
def cast(g):
    x = g.take("ffiiub", exact=True)
    return g.cast(x, g.pick(FLOAT, FLOAT, BOOL, INT64, INT32, *NARROW))


@step(3)
def where(g):
    x = g.take("ffi")
    require(_is_wide(x))
    return g.op("Where", g.partner(x, BOOL), *g.shuffled([x, g.partner(x)]))


@step(4)
def mask(g):
    """Put -inf into a value, in one of the ways that models do."""
    x, how = g.take(ranks=range(1, 5), finite=True), g.pick("where", "where", "add", "log")
    keep = g.partner(x, BOOL)
    if how == "where":
        x = g.op("Where", keep, *g.shuffled([x, g.constant(-np.inf)]))
    else:
        x = g.op("Add", x, g.op("Log", g.cast(keep, FLOAT)) if how == "log" else g.op("Where", keep, 0.0, -np.inf))
    g.pool.append(x)
    if g.chance(0.4):
        g.grow(1)
        x = g.take(ranks=range(1, 5))
    kind = g.pick("Softmax", "Softmax", "Sigmoid", "Exp", "Relu", "ReduceMax")
    if kind == "ReduceMax":
        return g.op(g.pick("Relu", "Exp", "Identity"), g.op(kind, x, [g.axis(x)]))
    y = g.op(kind, x, axis=g.axis(x) if kind == "Softmax" else None)
    if kind == "Softmax" and not y.finite and g.chance():
        return g.op("IsNaN", y)
    return g.op(g.pick("Greater", "Equal"), y, 0.0) if x.exact and g.chance() else y


@step(5)
def reduction(g):
    kind = g.pick("Sum", "Sum", "Mean", "Max", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    x = g.take("f" if kind[0] == "L" else "ffi", range(1, 5), filled=kind == "LogSumExp")
    require(_is_wide(x) and (x.filled or x.dtype == FLOAT or kind not in ("Max", "Min")))
    axes = None if g.chance(0.1) else g.shuffled(range(x.rank))[: g.pick(1, 1, 2, 3)]
    return g.op("Reduce" + kind, x, axes, keepdims=g.pick(0, 1))


@step(1)
def integer_reduction(g):
    """Reduce integers that are large enough to strain a sum."""
    high = g.pick(2**20, 2**26, 2**31 - 2)
    x = g.operand([g.size(), g.size()], lambda shape: g.numbers.integers(high // 2, high, shape), constant=0)
    require(x.filled)
    return g.op("Reduce" + g.pick("Mean", "Mean", "Sum", "Max", "Min"), x, [g.axis(x)], keepdims=g.pick(0, 1))


@step(3)
def softmax(g):
    x = g.take(ranks=range(1, 5))
    x = g.op("Add", x, g.pick(100.0, -200.0)) if g.chance(0.3) else x
    y = g.op(g.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=g.axis(x))
    g.pool.append(y)
    return g.pick(along_an_axis, comparison)(g) if y.exact else y  # the weight of a lone entry is exactly 1


@step(3)
def along_an_axis(g):
    kind = g.pick("ArgMax", "ArgMin", "TopK", "CumSum")
    x = g.take("ffi", range(1, 5), exact=kind != "CumSum", filled=kind != "CumSum")
    axis = g.axis(x)
    require(_is_wide(x))
    if kind == "CumSum":
        return g.op(kind, x, axis, exclusive=g.pick(0, 1), reverse=g.pick(0, 1))
    if kind == "TopK":
        return g.op(kind, x, g.number(1, min(x.dims[axis])), axis=axis, largest=g.pick(0, 1), outputs=2)
    return g.op(kind, x, axis=axis, keepdims=g.pick(0, 1), select_last_index=g.pick(0, 1))


@step(6)
def product(g):
    x = g.take("fffi", (1, 2, 2, 2, 3, 3, 4), finite=True)
    require(_is_wide(x))
    if x.rank in (2, 3) and g.chance(0.4):  # batch axes along which only the other operand varies
        x = g.op("Unsqueeze", x, [g.between(0, x.rank - 2)])
    left = x.rank == 1 or g.chance(0.7)
    matrix = [x.dims[-1], g.size()] if left else [g.size(), x.dims[-2]]
    if x.rank == 2 and left and x.dtype == FLOAT and g.chance(0.3):
        flip, bias = g.pick(0, 1), g.weight(matrix[1]) if g.chance() else None
        return g.op("Gemm", x, g.weight(*matrix[:: 1 - 2 * flip]), bias, transB=flip, alpha=g.pick(1.0, 0.5))
    batch = g.pick([], g.broadcasting(x.dims[:-2]), g.broadcasting(x.dims[:-2]), g.shuffled(x.dims[:-2]))
    dims = [x.dims[-1]] if left and g.chance(0.1) else [*batch, *matrix]
    if x.rank > 1 and g.chance(0.1):
        return g.op("MatMul", x, g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    return g.op("MatMul", *[x, g.data(dims, x.dtype, eighths)][:: 1 if left else -1])


@step(2)
def normalization(g):
    x = g.take(ranks=range(2, 5), filled=True, finite=True)
    kind = g.pick("Layer", "Batch", "Instance")
    if kind == "Layer":
        axis = g.between(1, x.rank - 1)
        scale, bias = g.weight(*x.dims[axis:]), g.weight(*x.dims[axis:])
        return g.op("LayerNormalization", x, scale, g.pick(bias, None), axis=axis)
    require(kind == "Batch" or x.rank > 2)
    channels = x.length(1)
    statistics = [g.weight(channels), g.numbers.uniform(0.5, 2, channels)] if kind == "Batch" else []
    return g.op(kind + "Normalization", x, g.weight(channels), g.weight(channels), *statistics)
