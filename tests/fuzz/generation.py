"""The case of a seed."""

import numpy as np

from tests.fuzz import (  # noqa: F401  (they add steps)
    steps_arithmetic,
    steps_attributes,
    steps_control,
    steps_degenerate,
    steps_doubles,
    steps_halves,
    steps_images,
    steps_integers,
    steps_magnifying,
    steps_masks,
    steps_movement,
    steps_not_finite,
    steps_recurrent,
)
from tests.fuzz.growing import STEPS, Grower
from tests.fuzz.steps_large import far_index, long_sum
from tests.fuzz.steps_long import LONG_STEPS

LARGE_EVERY, LONG_EVERY = 300, 50


def case_of(seed):
    large, long = (seed % every == every - 1 for every in (LARGE_EVERY, LONG_EVERY))
    g = Grower(seed, calls=1, most_elements=2**25) if large or long else Grower(seed)
    with np.errstate(all="ignore"):
        if large:
            g.grow(1, [long_sum if seed // LARGE_EVERY % 3 else far_index])
        elif long:
            g.grow(1, LONG_STEPS)
        else:
            g.grow(g.pick(1, 2, 2, 3, 3, 4, 5, 7))
        while not (case := g.case()).graph.outputs or not case.graph.inputs:
            g.grow(1, list(STEPS))
    return case
