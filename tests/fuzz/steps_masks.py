"""Steps whose mask arrives in an input, where the converter cannot see how low it goes."""

import numpy as np

from tests.fuzz.growing import BOOL, MASKS, eighths, normal, step
from tests.fuzz.tensors import require


def _masked(g, dims):
    """Scores of which some are masked. Most often the first of each row is not."""
    low, spares_first = g.pick(*MASKS), g.chance(0.8)

    def hidden(shape):
        return (g.numbers.random(shape) < 0.5) & (np.arange(shape[-1]) >= spares_first)

    how, style = g.pick("add", "add", "where", "fed"), g.pick(eighths, normal)
    if how == "fed":
        return g.data(dims, style=lambda g, shape: np.where(hidden(shape), low, style(g, shape)), constant=0)
    x = g.data(dims, style=style, constant=0)
    if how == "where":
        filling = g.data([], style=lambda *_: low)
        return g.op("Where", g.data(dims, BOOL, constant=0), x, filling)
    mask = g.data(dims[g.pick(0, -1) :], style=lambda _, shape: np.where(hidden(shape), low, 0), constant=0)
    return g.op("Add", x, mask)


@step(4)
def masked_weights(g):
    """The weight of a masked score is exactly 0, also to a product with that score."""
    z = _masked(g, [g.size(), g.pick(g.size(), 4, 16)])
    kind = g.pick("Softmax", "Softmax", "Sigmoid", "Sigmoid", "Exp")
    p = g.op(kind, z, axis=-1 if kind == "Softmax" else None)
    how = g.pick("plain", "score", "score", "entropy", "test", "values")
    if how == "score":
        return g.op("Mul", *g.shuffled([z, p]))
    if how == "entropy":
        return g.op("ReduceSum", g.op("Mul", p, g.op("LogSoftmax", z, axis=-1)), [-1])
    if how == "values":
        return g.op("MatMul", p, g.weight(p.dims[-1], g.size()))
    return g.op(g.pick("Greater", "Equal"), p, 0.0) if how == "test" else p


@step(3)
def masked_extremes(g):
    z = _masked(g, [g.pick(1, 2), g.channels, *[g.pick(2, 4, 5) for _ in range(g.pick(1, 2))]])
    kind = g.pick("MaxPool", "MaxPool", "GlobalMaxPool", "Reduce", "Reduce", "ArgMax", "Relu", "Tanh")
    if kind == "MaxPool":
        return g.op(kind, z, kernel_shape=[2] * (z.rank - 2), strides=[g.pick(1, 2)] * (z.rank - 2))
    if kind == "Reduce":
        return g.op(kind + g.pick("Max", "Max", "Min", "Sum", "Mean", "LogSumExp"), z, [g.axis(z)])
    require(kind != "ArgMax" or z.exact)
    return g.op(kind, z, axis=g.axis(z) if kind == "ArgMax" else None)
