"""Steps with subgraphs, which are grown from the same steps as the main graph."""

import numpy as np

from tests.fuzz.case import Node
from tests.fuzz.growing import BOOL, FLOAT, INT64, step
from tests.fuzz.tensors import require, tensor_of


def condition(g):
    """A boolean with one element: an input, or a test of a size or of data."""
    how = g.pick("input", "input", "size", "data")
    if how == "input":
        return g.data(g.pick([], [], [1]), BOOL, constant=0.1)
    if how == "size":
        test = g.op(g.pick("Equal", "Greater"), g.number(0, 9), [g.between(0, 3)])
    else:
        x = g.take(ranks=range(1, 5), exact=True, finite=True)
        test = g.op("Less", g.op("ReduceSum", x, keepdims=g.pick(0, 1)), g.pick(0.0, 5.0))
    return g.scalar(test) if test.rank > 1 or g.chance() else test


def _like(g, x, same_shape=False):
    """The latest value of the type and rank of `x`, after a few more steps."""
    g.pool.append(x)
    g.grow(g.pick(1, 1, 2))
    fits = [z for z in g.pool if z.dtype == x.dtype and (z.dims == x.dims if same_shape else z.rank == x.rank)]
    last = g.pool[-1]
    if fits[-1] is last or last.dtype not in (FLOAT, INT64) or x.dtype == BOOL:
        return fits[-1]
    # The steps have changed the rank or type. Their result still counts, through a scalar.
    require(last.exact or x.dtype == FLOAT)
    total = g.scalar(g.op("ReduceSum", last, keepdims=1)) if last.rank else last
    return g.op("Add", fits[-1], g.cast(total, x.dtype))


@step(3)
def branch(g):
    require(g.depth < 2)
    test, starts = condition(g), [g.take("fffib") for _ in range(g.pick(1, 1, 2))]
    bodies = {
        name: g.subgraph([], lambda: [x if g.chance(0.15) else _like(g, x) for x in starts])[0]
        for name in ("then_branch", "else_branch")
    }
    return g.op("If", test, outputs=len(starts), **bodies)


@step(4)
def loop(g):
    require(g.depth < 2)
    trips, stops_early = g.scalar(g.number(0, 3)), g.chance(0.3)
    starts, stacks = [g.take("fffi") for _ in range(g.pick(0, 1, 1, 1, 2))], g.pick(0, 0, 1, 1, 2)
    require(starts or stacks)
    idle = not any(trips.arrays)

    def body(iteration, going, *state):
        g.pool += [iteration, g.cast(iteration, FLOAT)][: g.between(0, 2)]
        updated = [_like(g, x, same_shape=g.chance(0.7)) for x in state]
        rows = [g.pick(iteration, *updated, g.pool[-1] if g.pool else iteration) for _ in range(stacks)]
        if idle and updated and g.chance():
            updated[0] = _out_of_range(g, updated[0])
        again = going
        if stops_early:
            again = g.op("Less", iteration, g.pick(1, [1])) if g.chance() else condition(g)
        return [again, *updated, *rows]

    first = [[tensor_of(np.array(x))] * g.calls for x in (0, True)]
    graph, results = g.subgraph([*first, *map(g.tensors_of, starts)], body)
    if results[0].rank:  # the condition comes back as a vector
        del g.types[graph.inputs[1]]
    for name, row in list(zip(graph.outputs, results))[1 + len(starts) :]:
        if not all(trips.arrays):
            require(all(len(set(sizes)) == 1 for sizes in row.dims))
            g.types[name] = row.dtype, row.arrays[0].shape
    going = g.data([], BOOL) if g.chance(0.1) else g.constant(True)
    return g.op("Loop", trips, going, *starts, body=graph, outputs=len(starts) + stacks)


def _out_of_range(g, x):
    """Add to `x` an entry from past the end of a vector. That is valid in a body that never runs."""
    vector, entry = g.data([3], x.dtype, constant=0), g.name()
    g.nodes.append(Node("Gather", (vector.name, g.constant(5).name), (entry,), {}))
    return g.op("Add", x, g.bind(entry, [tensor_of(np.zeros((), x.dtype))] * g.calls))
