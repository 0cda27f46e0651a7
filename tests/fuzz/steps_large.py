"""Steps on tensors so long that float32 cannot count their elements, or add them up one by one.

They take a hundred times as long as the others, so `generation.py` gives them a few graphs of their own.
"""

import numpy as np

from tests.fuzz.growing import FLOAT, INT64


def long_sum(g):
    dims = g.shuffled([g.pick(1, 2), *g.pick((512, 512), (1, 300_000), (100_000, 3))])
    x = g.operand([1, *dims], lambda shape: np.full(shape, g.pick(0.7, 0.1, 100.3), FLOAT), constant=0)
    kind = g.pick("GlobalAveragePool", "ReduceMean", "ReduceSum", "ReduceL2")
    return g.op(kind, x) if kind.startswith("Global") else g.op(kind, x, g.pick(None, [2, 3], [1, 2, 3]))


def far_index(g):
    """Make a tensor of more than 2^24 elements, write to its end by chance, and read from there."""
    columns = g.pick(1, 1, 3, 4097)
    rows = 2**24 // columns + g.between(2, 5)
    size = g.operand([1], lambda _: np.int64([rows * columns]), constant=0)
    x = g.op("Range", 0, g.scalar(size), 1) if g.chance(0.4) else g.op("ConstantOfShape", size)
    shape = [rows, columns] if columns > 1 else [rows]
    x = g.op("Reshape", x, [-1, columns]) if columns > 1 else x
    places = g.input([np.array([[size - back for size in shape] for back in (1, 2)])] * g.calls)
    if x.dtype != INT64:
        x = g.op("ScatterND", x, places, [1.0, 2.0], reduction=g.pick(None, "add"))
    if g.chance():
        return g.op("GatherND", x, places)
    return g.op("Slice", g.op("Reshape", x, [-1]), [-4], [2**63 - 1])
