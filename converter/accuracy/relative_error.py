"""Measures an output's relative error: the L2 norm of its difference, over that of its spread.

`--max-error` limits it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from onnx2mnn.converter.accuracy.compare import find_value_range
from onnx2mnn.schema.lazy import Array

_SOME_SPREAD = 1e-12
"""A spread below this share of an output's power is rounding."""


SampleSummary = tuple[float, float, float, int]
"""One sample's squared error and squared spread, and the mean and the count of its values."""


def summarise_sample(got: Array, want: Array) -> SampleSummary:
    """Summarise one sample. Masks and infinities do not count towards the spread, where they would hide any error."""
    if got.shape != want.shape:
        return math.inf, 0, 0, 1
    ordinary = np.abs(want) < find_value_range(want).mask if want.dtype.kind == "f" else np.ones(want.shape, bool)
    values = want[ordinary].astype(np.float64)
    mean = float(values.mean()) if values.size else 0.0
    with np.errstate(all="ignore"):
        gap = float(np.square(got[ordinary] - values).sum())
    if math.isnan(gap) or not np.allclose(got[~ordinary], want[~ordinary], rtol=0.1, equal_nan=True):
        gap = math.inf
    return gap, float(np.square(values - mean).sum()), mean, values.size


class RelativeError:
    """Accumulates the relative error of one output over the samples. It keeps a few numbers for each."""

    def __init__(self, samples: Iterable[SampleSummary] = ()) -> None:
        self._samples = list(samples)

    def add(self, got: Array, want: Array) -> None:
        """Add one sample's output, and the values that it should have."""
        self._samples.append(summarise_sample(got, want))

    def value(self, deviations: float = 0) -> float:
        """Return the error, plus `deviations` standard errors of its estimate from these samples."""
        gaps, spreads = self._sum_squares()
        if not gaps.any():
            return 0.0
        if not (np.isfinite(gaps).all() and spreads.any()):
            return math.inf
        square = gaps.sum() / spreads.sum()
        scatter = np.std(gaps - square * spreads, ddof=1) * math.sqrt(len(gaps)) if len(gaps) > 1 else gaps.sum()
        return math.sqrt(square + deviations * scatter / spreads.sum())

    def spread(self) -> float:
        """Return the norm that the error is relative to."""
        return math.sqrt(self._sum_squares()[1].sum())

    def _sum_squares(self) -> tuple[Array, Array]:
        """Return the squared error and the squared spread of each sample.

        An output with one value for each sample has no spread in it, so its spread across samples stands in.
        """
        gaps, spreads, means, counts = np.array(self._samples, np.float64).reshape(-1, 4).T
        powers = counts * means**2
        across = counts * (means - means @ counts / max(counts.sum(), 1)) ** 2
        return gaps, next((x for x in (spreads, across) if x.sum() > _SOME_SPREAD * powers.sum()), powers)


def measure_relative_error(got: Array, want: Array) -> float:
    """Return the error of a single sample."""
    error = RelativeError()
    error.add(got, want)
    return error.value()
