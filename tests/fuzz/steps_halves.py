"""Steps that cast to float16. Arithmetic on it is done in float32, so they only move, compare, test and cast it."""

import numpy as np

from tests.fuzz.growing import INT32, normal, step
from tests.fuzz.steps_movement import concat, gather, reshape, slice_, split, squeeze, transpose
from tests.fuzz.tensors import FLOAT, HALF

EDGES = 0.1, 0.10001, 1, 1.0002, 1 + 2**-11, 2049, 2051, 65_504, 65_519, 65_520, 70_000, -1e6, 2**-25, 4e-8, 1e-6, 0


def _edges(g, shape):
    """Neighbours that round alike, ties, and the ends of the range."""
    return g.numbers.choice(EDGES, shape) * g.numbers.choice([1, 1, -1], shape)


def _move(g, x):
    """Only the moves that ONNX Runtime has for float16. Round others it puts casts, which it cancels with ours."""
    return g.apply(g.pick(transpose, reshape, squeeze, concat, split, slice_, gather), x)


@step(3)
def halves(g):
    how, dims = g.pick("pool", "input", "input", "integer"), [g.size() for _ in range(g.between(1, 2))]
    if how == "integer":
        x = g.operand(dims, lambda shape: g.numbers.integers(-5000, 5000, shape, INT32), constant=0)
    else:
        x = g.take(exact=True) if how == "pool" else g.data(dims, style=g.pick(_edges, _edges, normal), constant=0)
    y = g.chain(g.cast(x, HALF), [_move], g.pick(0, 1, 1, 2))
    end = g.pick("IsInf", "integer", "compare", "compare", "error", "float")
    if end == "IsInf":
        return g.op(end, y)
    if end == "integer":
        return g.cast(y, g.pick(INT32, np.dtype(bool)))
    y = g.cast(y, FLOAT)
    if end == "compare":
        return g.op(g.pick("Equal", "Less", "Greater"), y, float(np.float16(g.pick(0.1, 1, 2048, 0))))
    return g.op("Sub", y, g.cast(x, FLOAT)) if end == "error" and y.dims == x.dims else y
