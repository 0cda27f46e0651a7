"""Steps in which a size is 0, 1 or -1 in some calls, and then means something else."""

import numpy as np

from tests.fuzz.case import Graph, Node
from tests.fuzz.growing import eighths, step
from tests.fuzz.steps_arithmetic import product
from tests.fuzz.steps_movement import transpose
from tests.fuzz.tensors import require


def _sizes(g, *options):
    return tuple(g.pick(*options) for _ in range(g.calls))


@step(2)
def bag(g):
    """Reduce the rows between two offsets, of which there may be none, as an EmbeddingBag does."""
    rows = g.data([6, g.pick(1, 2, 4)], style=eighths)
    offsets = g.operand([4], lambda shape: np.sort(g.numbers.choice([0, 2, 2, 3, 6], shape)), constant=0)
    if g.chance():
        start, end = (g.op("Gather", offsets, [at]) for at in (1, 2))
    else:
        at = g.operand([1], lambda shape: g.numbers.integers(0, 3, shape), constant=0)
        start, end = (g.op("Slice", offsets, g.op("Add", at, [n]), g.op("Add", at, [n + 1])) for n in (0, 1))
    chosen = g.op("Slice", rows, start, end, g.pick(None, [0]))
    kind = g.pick("Mean", "Mean", "Mean", "Sum", "Max", "Prod", "L2")
    return g.op("Reduce" + kind, chosen, [0], keepdims=g.pick(0, 1))


@step(2)
def computed_target(g):
    """Reshape to a computed size that is 0, which copies the operand's, or -1, which is the rest."""
    x = g.take("ffi", range(2, 5), filled=True)
    special = g.pick(0, -1)
    first = tuple(g.pick(special, special, size) for size in x.dims[0])
    if g.chance(0.7):
        size = g.op("Shape", g.data([tuple(n - special for n in first)], style=eighths, constant=0))
        size = g.op("Sub", size, [1]) if special else size
    else:
        size = g.input([np.int64([n]) for n in first])
    rest = g.op("Shape", x, start=1) if special or g.chance() else [-1]
    y = g.op("Reshape", x, g.op("Concat", size, rest, axis=0))
    if g.chance():  # the result's true size, not the 0 or -1, is what a later Shape reports
        return [y, g.op(g.pick("Identity", "ConstantOfShape"), g.op("Shape", y))]
    return y


@step(1)
def squeeze_if_single(g):
    """PyTorch writes `x.squeeze(0)` on a dynamic batch as an If, whose result has no fixed rank."""
    require(not g.depth)
    batch, inner = _sizes(g, 1, 1, 2, 3), g.pick(1, 4)
    x = g.data([batch, g.pick(2, 5), inner], style=eighths, constant=0)
    g.types[x.name] = x.dtype, (None, *g.types[x.name][1][1:])
    single, bodies = g.op("Equal", g.op("Shape", x, end=1), [1]), {}
    for name, op, *axes in (("then_branch", "Squeeze", g.constant([0]).name), ("else_branch", "Identity")):
        node = Node(op, (x.name, *axes), (g.name(),), {})
        bodies[name] = Graph((), (node,), node.outputs)
    y = g.op("If", single, **bodies)
    return g.op("MatMul", y, g.data([batch, inner, 3], style=eighths))


@step(1)
def empty_operand(g):
    """Multiply or rearrange a tensor of which one axis comes and goes."""
    dims = g.shuffled([_sizes(g, 0, 0, 1, 3), g.pick(1, 4), *[2] * g.pick(0, 1)])
    return g.apply(g.pick(product, product, transpose), g.data(dims, style=eighths, constant=0))


@step(1)
def pool_of_a_short_signal(g):
    """A signal that is one short of the window gives no frame at all."""
    size = g.pick(2, 3)
    x = g.data([1, g.channels, _sizes(g, size - 1, size - 1, size, 8)], style=eighths, constant=0)
    return g.op(g.pick("MaxPool", "AveragePool"), x, kernel_shape=[size])
