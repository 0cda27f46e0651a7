"""Links of a chain that suit values of any type. A link takes a `Grower` and a value, and returns the next value."""

import numpy as np

from tests.fuzz.growing import BOOL, UINT64
from tests.fuzz.steps_control import condition
from tests.fuzz.steps_movement import concat, gather, pad, repeat, reshape, slice_, split, squeeze, transpose
from tests.fuzz.tensors import require, tensor_of


def move(g, x):
    return g.apply(g.pick(transpose, reshape, squeeze, concat, split, slice_, pad, repeat, gather), x)


def choose(g, x, other, test=None):
    require(x.dtype != UINT64)  # ONNX Runtime has no kernel
    return g.op("Where", test or g.partner(x, BOOL), *g.shuffled([x, other]))


def through_control(links):
    """A link that carries its value through an If or a Loop, whose bodies are chains of `links`."""

    def link(g, x):
        require(g.depth < 2)

        def onward(x):
            y = g.chain(x, links, g.pick(1, 1, 2))
            require(y.dtype == x.dtype and y.dims == x.dims)
            return y

        if g.chance(0.4):
            test = condition(g)
            bodies = {name: g.subgraph([], lambda: [onward(x)])[0] for name in ("then_branch", "else_branch")}
            return g.op("If", test, **bodies)
        trips = g.scalar(g.number(0, 4))
        stacks = all(trips.arrays) and g.chance(0.3)
        first = [[tensor_of(np.array(n))] * g.calls for n in (0, True)]
        body, _ = g.subgraph(
            [*first, g.tensors_of(x)], lambda _, going, state: [going, *[onward(state)] * (1 + stacks)]
        )
        results = g.op("Loop", trips, g.constant(True), x, body=body, outputs=1 + stacks)
        return results[1] if stacks else results

    return link
