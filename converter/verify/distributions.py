"""Whether random draws follow their distribution, and are independent. Sound ones fail a test once in a billion."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import Draw

_LOG_ODDS = math.log(2e9)
_GRAIN = 5e-3  # what rounding the draws to half precision can add to the distance
_MOST_VALUES, _MOST_PAIRED_VALUES, _MOST_PAIRED_DRAWS = 200_000, 4096, 64


def misfit(draw: Draw, samples: Sequence[Array]) -> str:
    """What is wrong with the values that one node drew, by its bounds and a Kolmogorov-Smirnov test; or nothing."""
    values = np.concatenate([sample.reshape(-1) for sample in samples])
    if not values.size:
        return ""
    if not np.isfinite(values).all():
        return "its draws are not all finite"
    if draw.distribution == "uniform" or not _spread(draw):
        low, high = sorted((draw.a, draw.b if _spread(draw) else draw.a))
        slack = 1e-3 * max(abs(low), abs(high))
        if values.min() < low - slack or values.max() > high + slack:
            return f"its draws run from {values.min():.6g} to {values.max():.6g}, outside [{low:g}, {high:g}]"
    if not _spread(draw):
        return ""
    shares = np.sort(_shares(draw, values[:: -(-values.size // _MOST_VALUES)]))
    steps = np.arange(shares.size + 1) / shares.size
    distance = max((steps[1:] - shares).max(), (shares - steps[:-1]).max())
    if distance <= math.sqrt(_LOG_ODDS / 2 / shares.size) + _GRAIN:
        return ""
    found = f"mean {values.mean():.4g}, deviation {values.std():.4g}, Kolmogorov-Smirnov distance {distance:.2g}"
    return f"its {values.size:,} draws are not {draw.distribution}({draw.a:g}, {draw.b:g}): {found}"


def dependent_pair(samples: Sequence[tuple[Draw, Array]]) -> tuple[Draw, Draw] | None:
    """Two executions of random nodes, perhaps of the same one, whose values are equal or correlated."""
    usable = [(draw, sample) for draw, sample in samples if _spread(draw)][:_MOST_PAIRED_DRAWS]
    centred = [(draw, _shares(draw, sample.reshape(-1)[:_MOST_PAIRED_VALUES]) - 0.5) for draw, sample in usable]
    for position, (second, y) in enumerate(centred):
        for first, x in centred[:position]:
            n = min(x.size, y.size)
            equal = n >= 3 and np.abs(x[:n] - y[:n]).max() < 1e-5
            if equal or (n and abs(12 * (x[:n] * y[:n]).mean()) > 7.5 / math.sqrt(n) and n >= 64):
                return first, second
    return None


def _spread(draw: Draw) -> float:
    return draw.b if draw.distribution == "normal" else draw.b - draw.a


def _shares(draw: Draw, values: Array) -> Array:
    """The distribution function of each value, which is uniform on [0, 1] if the draws are right."""
    standard = (values.astype(np.float64) - draw.a) / _spread(draw)
    if draw.distribution == "uniform":
        return standard
    return np.array([0.5 * math.erfc(-z / math.sqrt(2)) for z in standard.tolist()])
