"""Steps in which one operator has a tiny error, and a later one would magnify it."""

import numpy as np

from tests.fuzz.growing import BOOL, INT32, counts, eighths, flat_region, normal, step, zero_region
from tests.fuzz.steps_movement import slice_, transpose


def _wide_image(g, style):
    """An image that is large enough for the runtime to choose Winograd's method."""
    channels, side = g.pick((3, 24), (8, 16), (16, 12), (16, 18))
    return g.data([1, channels, g.pick(side, 8), side], style=style, constant=0)


def _convolved(g):
    """A convolution with a region in which every term is 0, and whether its result is never negative."""
    x, energy = _wide_image(g, zero_region), g.chance()
    x = g.op(g.pick("Abs", "Relu"), x) if energy else x
    if g.chance(0.25):
        x = g.op("Relu", g.op("Conv", x, normal(g, (x.length(1), x.length(1), 1, 1))))
    size, filters = g.pick(2, 3, 3, 3, 5), g.pick(4, 8, 16)
    if g.chance(0.65):
        weight = normal(g, (filters, x.length(1), size, size))
        return g.op("Conv", x, np.abs(weight) if energy else weight, pads=[g.pick(0, size // 2)] * 4), energy
    x, stride = g.op("Slice", x, [0], [4], [2]) if g.chance() else x, g.pick(1, 2, 2)
    weight = normal(g, (x.length(1), g.pick(4, 16), *[g.pick(3, 4, 4, 6)] * 2))
    return g.op("ConvTranspose", x, np.abs(weight) if energy else weight, strides=[stride] * 2, pads=[1] * 4), energy


def _tiny(g, shape):
    return g.numbers.choice([-1, 1], shape) * 10 ** g.numbers.uniform(-9, -2, shape)


def _squashed(g):
    """The small end of a Tanh, a Softmax, a Sigmoid or a SiLU, and whether it is never negative."""
    kind, dims = g.pick("Tanh", "Tanh", "Softmax", "Sigmoid", "silu"), [g.size(), g.pick(3, 16)]
    if kind == "Softmax":
        return g.op(kind, g.op("Mul", g.data(dims, style=eighths, constant=0), g.pick(4.0, 12.0)), axis=-1), True
    x = g.data(dims, style=_tiny, constant=0)
    if kind == "Tanh":
        y = g.op(kind, x)
    elif kind == "silu":
        y = g.op("Mul", x, g.op("Sigmoid", x))
    else:
        return g.op(kind, g.op("Sub", x, g.pick(2.0, 5.0))), True
    return (g.op("Div", y, x), True) if g.chance(0.3) else (y, False)


def _normalised(g):
    """A norm of rows of which some are flat, or exactly 0."""
    x = g.data([g.pick(1, 2), g.pick(2, 4), g.pick(3, 16, 200)], style=g.pick(flat_region, zero_region), constant=0)
    x = g.op("Transpose", x, perm=[0, 2, 1]) if g.chance() else x
    if g.chance():
        return g.op("LayerNormalization", x, np.ones(x.length(2)), epsilon=g.pick(None, 1e-6)), False
    return g.op("InstanceNormalization", x, np.ones(x.length(1)), np.zeros(x.length(1))), False


@step(6)
def magnify(g):
    g.most_elements, usual = 4 * g.most_elements, g.most_elements
    try:
        return _magnified(g, *g.pick(_convolved, _convolved, _squashed, _squashed, _normalised)(g))
    finally:
        g.most_elements = usual


def _magnified(g, y, positive):
    y = g.apply(g.pick(transpose, slice_), y) if g.chance(0.2) else y
    how, tiny = g.pick("Sqrt", "Log", "Div", "Reciprocal", "unit", "unit", "mask"), g.pick(1e-12, 1e-9)
    if how in ("Sqrt", "Log", "Reciprocal"):
        return g.op(how, g.op(g.pick("Add", "Max"), y if positive else g.op("Abs", y), tiny))
    if how == "Div":
        return g.op("Tanh", g.op(how, y, 1e-6)) if g.chance() else g.op(how, y, g.op("Add", g.op("Abs", y), tiny))
    if how == "unit":
        return g.op("Div", y, g.op("Max", g.op("ReduceL2", y, [g.pick(1, 1, -1)]), tiny))
    return g.op("Mul", y, g.op("Where", g.data(g.broadcasting(y.dims), BOOL, constant=0), 0.0, -1e9))


@step(2)
def edges_of_an_offset_image(g):
    """Filters that sum to 0 cancel the offset of heights or temperatures, but not an error that follows its size."""
    level = g.pick(300, 1000, 4000)
    x = _wide_image(g, lambda g, shape: level + g.numbers.integers(-4, 5, shape) / 8)
    edge = g.pick([[1, 0, -1], [2, 0, -2], [1, 0, -1]], [[0, 1, 0], [1, -4, 1], [0, 1, 0]])
    return g.op("Conv", x, g.numbers.integers(-1, 2, (g.pick(8, 16), x.length(1), 1, 1)) * np.float32(edge))


@step(2)
def whole_quotient(g):
    """Round a quotient whose operand comes from an operator that could round, but here does not."""
    divisor, dims = float(g.pick(7, 25, 41, 47, 55, 61)), [g.size(), 8]
    if g.chance(0.3):
        squares = g.data(dims, style=lambda g, shape: np.square(divisor * g.numbers.integers(0, 9, shape)), constant=0)
        x = g.op("Sqrt", squares)
    else:
        one = g.op(g.pick("Exp", "Cos"), g.data(dims, style=lambda _, shape: np.zeros(shape), constant=0))
        x = g.op("Mul", one, g.data(dims, style=lambda g, shape: divisor * counts(g, shape), constant=0))
    y = g.op("Div", x, divisor)
    return g.op(g.pick("Floor", "Ceil"), y) if g.chance(0.7) else g.cast(y, INT32)
