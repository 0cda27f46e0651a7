"""Steps that cast up to doubles because float32 would fail, and cast the result back."""

import numpy as np

from tests.fuzz.growing import INT32, INT64, eighths, normal, offset, step
from tests.fuzz.links import choose, move, through_control
from tests.fuzz.steps_arithmetic import COMPARISONS
from tests.fuzz.tensors import DOUBLE, FLOAT, require

CONSTANTS = 0.1, 1 / 3, np.pi, 2.0, 1e-3, 1 + 2.0**-30, 86_400.0, 1e6 + 0.1, 2.0**24 + 1, -1.7e9


def double(g, number):
    return g.constant(number, DOUBLE)


def _other(g, x):
    if g.chance():
        return double(g, g.pick(*CONSTANTS))
    return g.data(g.broadcasting(x.dims), DOUBLE, g.pick(normal, offset, eighths), constant=0.2)


def _arithmetic(g, x):
    kind = g.pick("Add", "Sub", "Mul", "Mul", "Div", "Max", "Min")
    return g.op(kind, *g.shuffled([x, x if kind == "Mul" and g.chance(0.3) else _other(g, x)]))


def _there_and_back(g, x):
    """Add a large number and take it away, which leaves nothing of a float32."""
    far = double(g, g.pick(1e5, 2.0**24, 1.7e9))
    return g.op("Sub", g.chain(g.op("Add", x, far), [move, _unary], g.pick(0, 1)), far)


def _unary(g, x):
    kind = g.pick("Neg", "Abs", "Relu", "Floor", "Ceil", "Round", "Clip", "Mod", "Where")
    if kind == "Clip":
        return g.op(kind, x, double(g, -np.pi), double(g, g.pick(1 / 3, 1e6 + 0.1)))
    if kind == "Mod":
        return g.op(kind, x, double(g, g.pick(1.0, 7.0, 2 * np.pi, 86_400.0)), fmod=1)
    return choose(g, x, _other(g, x)) if kind == "Where" else g.op(kind, x)


def _function(g, x):
    kind = g.pick("Sqrt", "Log", "Exp", "Sin", "Cos", "Tanh", "Sigmoid", "Pow")
    if kind in ("Sqrt", "Log", "Pow"):
        x = g.op("Add", g.op("Abs", x), double(g, g.pick(1e-3, 1.0)))
    elif kind in ("Sin", "Cos"):
        x = g.op("Mul", x, double(g, g.pick(1.0, 2 * np.pi * 440, 1e5 / 3)))
        require(max(np.abs(array).max(initial=0) for array in x.arrays) < 1e9)
    y = g.op(kind, x, double(g, g.pick(2.0, 3.0, 0.5, -1.5))) if kind == "Pow" else g.op(kind, x)
    require(y.finite >= x.finite)
    return y


def _along_an_axis(g, x):
    kind = g.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "CumSum", "Softmax", "LayerNormalization")
    axis = g.axis(x)
    require(x.filled or kind in ("ReduceSum", "ReduceMean", "CumSum"))
    if kind == "CumSum":
        return g.op(kind, x, axis, exclusive=g.pick(0, 1), reverse=g.pick(0, 1))
    if kind == "LayerNormalization":
        return g.op(kind, x, double(g, np.ones(x.length(-1))), epsilon=g.pick(None, 2.0**-10))
    return g.op(kind, x, axis=axis) if kind == "Softmax" else g.op(kind, x, [axis], keepdims=g.pick(0, 1))


def _product(g, x):
    require(x.rank and x.filled and x.finite)
    return g.op("MatMul", x, g.data([x.dims[-1], g.pick(1, 3)], DOUBLE, g.pick(normal, eighths)))


ELEMENTWISE = [_arithmetic, _arithmetic, _there_and_back, _unary, _function]
LINKS = [*ELEMENTWISE, _function, _along_an_axis, _along_an_axis, _product, move, through_control(ELEMENTWISE)]


def _finish(g, x):
    """End in float32 or in an integer, mostly by a way that shows the bits that float32 lacks."""
    how = g.pick("cast", "cast", "residue", "residue", "residue", "fraction", "compare", "rank", "integer")
    if how == "residue":  # what is left beside the first few digits
        peak = max(np.abs(array[np.isfinite(array)]).max(initial=1e-3) for array in x.arrays)
        x = g.op("Sin", g.op("Mul", x, double(g, 2.0 ** (g.between(16, 22) - int(np.log2(peak))))))
    elif how == "fraction":
        x = g.op("Sub", x, g.op("Floor", x))
    elif how == "compare":
        return g.op(g.pick(*COMPARISONS), g.op("Add", x, double(g, 2.0**-6)) if g.chance() else _other(g, x), x)
    elif how == "rank" and x.rank and x.filled:
        return g.op("ArgMax", g.op("Add", x, double(g, 2.0**28)), axis=g.axis(x))
    elif how == "integer":
        return g.cast(x, INT64)
    return g.cast(x, FLOAT)


@step(7)
def doubles(g):
    how, dims = g.pick("pool", "input", "input", "integer"), [g.size() for _ in range(g.between(1, 2))]
    if how == "integer":
        x = g.operand(dims, lambda shape: g.numbers.integers(2**24, 2**31 - 1, shape, INT32), constant=0)
    else:
        x = g.take("fffi") if how == "pool" else g.data(dims, style=g.pick(normal, offset, eighths), constant=0)
    return _finish(g, g.chain(g.cast(x, DOUBLE), LINKS, g.pick(1, 1, 2, 3)))


@step(1)
def variance_in_one_pass(g):
    level = g.pick(1000, 10_000)
    x = g.data([g.size(), g.pick(3, 16, 64)], DOUBLE, lambda g, shape: level + normal(g, shape), constant=0)
    mean = g.op("ReduceMean", x, [1])
    y = g.op("Sub", g.op("ReduceMean", g.op("Mul", x, x), [1]), g.op("Mul", mean, mean))
    return g.cast(g.op("Sqrt", g.op("Relu", y)) if g.chance(0.3) else y, FLOAT)
