"""Steps on rows of tens of thousands of terms, along which an error or a count builds up.

They take several times as long as the others, so `generation.py` gives them a few graphs of their own.
"""

import numpy as np

from tests.fuzz.growing import INT64, normal
from tests.fuzz.steps_doubles import double
from tests.fuzz.tensors import DOUBLE, FLOAT


def _row(g, array):
    """An input whose sizes are by chance not declared, so that the converter cannot see how long it is."""
    return g.input([np.asarray(array, FLOAT)], loose=g.pick(0, 1, 1))


def flat_norm(g):
    """On a flat row, one over the root of epsilon magnifies the drift of the mean."""
    shape = 1, g.pick(2, 80), g.pick(200, 800)
    x = _row(g, np.full(shape, g.pick(np.log(1e-10), 0.7, 273.15)))
    if g.chance(0.6):
        return g.op("LayerNormalization", x, np.ones(shape[1:]), axis=1)
    return g.op("InstanceNormalization", g.op("Reshape", x, [1, 1, -1]), [1.0], [0.0])


def long_softmax(g):
    """Many small terms vanish beside a large one, as over the vocabulary of a language model."""
    scores = np.zeros((1, g.pick(151_936, 262_144, 262_144)))
    scores[0, g.pick(0, 5)] = 16  # at most other heights, ONNX Runtime drifts too
    return g.op("ReduceMax", g.op("Softmax", _row(g, scores), axis=-1), keepdims=0)


def oscillator(g):
    """Sum a phase in doubles, as a neural vocoder does."""
    count, hertz = g.pick(4000, 24_000), g.cast(_row(g, [g.pick(440, 3521.7)]), DOUBLE)
    steps = g.op("Expand", g.op("Mul", hertz, double(g, 2 * np.pi / 24_000)), [count])
    return g.cast(g.op(g.pick("Sin", "Cos"), g.op("CumSum", steps, 0)), FLOAT)


def long_double_sum(g):
    """The mean of the deviations from a large level."""
    count, level = g.pick(5000, 60_000), g.pick(1000, 10_000)
    x = g.cast(_row(g, level + 0.1 + normal(g, (1, count))), DOUBLE)
    mean = g.op("ReduceMean", x, [1]) if g.chance() else g.op("MatMul", x, double(g, np.full((count, 1), 1 / count)))
    return g.cast(g.op("Sub", mean, double(g, level)), FLOAT)


def long_integer_sum(g):
    """Add up so many small numbers that only their count takes the sum beyond int32."""
    dtype = g.pick(np.uint16, np.int16)
    x = g.input([g.numbers.integers(25_000, 32_000, (g.pick(1, 2), 100_000), dtype)], loose=g.pick(0, 1))
    x, kind = g.cast(x, INT64), g.pick("ReduceSum", "ReduceSum", "ReduceMean", "CumSum")
    return g.op(kind, x, 1 if kind == "CumSum" else [1])


LONG_STEPS = [flat_norm, flat_norm, long_softmax, long_softmax, oscillator, long_double_sum, long_integer_sum]
