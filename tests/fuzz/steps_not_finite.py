"""Steps whose inputs hold NaN and infinities."""

import numpy as np

from tests.fuzz.growing import eighths, normal, special, step
from tests.fuzz.steps_arithmetic import (
    activation,
    arithmetic,
    by_feature,
    comparison,
    reduction,
    rounding,
    softmax,
    where,
)
from tests.fuzz.steps_images import pool


@step(5)
def not_finite(g):
    """Give NaN and infinities to an operator that is promised to take them."""
    x = g.data([g.size() for _ in range(g.between(1, 3))], style=special, constant=0)
    return g.apply(g.pick(activation, activation, arithmetic, by_feature, comparison, where, reduction, softmax), x)


@step(1)
def made_not_finite(g):
    x = g.data([g.size(), g.size()], style=lambda g, shape: g.numbers.integers(-1, 3, shape), constant=0)
    kind = g.pick("Log", "Sqrt", "Div")
    y = g.op(kind, g.pick(x, g.partner(x)), x) if kind == "Div" else g.op(kind, x)
    return g.apply(g.pick(activation, activation, arithmetic, reduction, softmax, rounding), y)


def _missing_values(g, shape):
    """A batch in which some samples have one entry that is not finite."""
    x = np.array(g.pick(eighths, normal)(g, shape))
    extremes = g.pick([np.nan], [np.nan], [np.nan, np.inf, -np.inf])
    for sample in x:
        if sample.size and g.chance(0.4):
            sample.flat[g.between(0, sample.size - 1)] = g.pick(*extremes)
    return x


@step(1)
def missing_value_in_a_pool(g):
    return g.apply(pool, g.data([g.pick(1, 2), g.channels, 4, 5], style=_missing_values, constant=0))


def _layer(g, x):
    width, features = g.pick(1, 4, 8), x.length(-1 if x.rank < 4 else 1)
    if x.rank == 4:
        size, bias = g.pick(1, 2, 3), normal(g, width) if g.chance() else None
        if g.chance(0.25):
            return g.op("ConvTranspose", x, normal(g, (features, width, size, size)), bias, strides=[g.pick(1, 2)] * 2)
        return g.op("Conv", x, normal(g, (width, features, size, size)), bias, pads=[size // 2] * 4)
    if x.rank == 2 and g.chance():
        return g.op("Gemm", x, normal(g, (width, features)), normal(g, width), transB=1)
    y = g.op("MatMul", x, normal(g, (features, width)))
    return g.op("Add", y, normal(g, width)) if g.chance() else y


@step(4)
def missing_value_in_a_batch(g):
    """Plain layers may give NaN for all of a sample that has a missing value, but the other samples are right."""
    batch = g.pick(2, 3, 5, tuple(g.between(1, 4) for _ in range(g.calls)))
    dims = g.pick([g.channels], [g.channels], [3, g.channels], [g.channels, 5, 6])
    y = g.data([batch, *dims], style=_missing_values, constant=0)
    for _ in range(g.pick(1, 1, 2, 3)):
        y = _layer(g, y)
        y = g.op(g.pick("Relu", "Relu", "Sigmoid", "Tanh"), y) if g.chance(0.6) else y
    return g.op("IsNaN", y) if g.chance(0.3) else y
