"""The case of a seed."""

import numpy as np

from tests.fuzz import steps_arithmetic, steps_control, steps_images, steps_movement  # noqa: F401  (they add steps)
from tests.fuzz.growing import STEPS, Grower
from tests.fuzz.steps_large import far_index, long_sum

LARGE_EVERY = 300


def case_of(seed):
    large = seed % LARGE_EVERY == LARGE_EVERY - 1
    g = Grower(seed, calls=1, most_elements=2**25) if large else Grower(seed)
    with np.errstate(all="ignore"):
        if large:
            g.grow(1, [long_sum if seed // LARGE_EVERY % 3 else far_index])
        else:
            g.grow(g.pick(1, 2, 2, 3, 3, 4, 5, 7))
        while not (case := g.case()).graph.outputs or not case.graph.inputs:
            g.grow(1, list(STEPS))
    return case
