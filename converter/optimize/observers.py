"""Gathers the statistics of calibration. The memory of none grows with the number of samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.evaluation import extract_patches, view_windows
from onnx2mnn.transforms.ir.ops import Conv, Grid
from onnx2mnn.transforms.quantization.gptq import Gptq

_BINS = 8192
_CLIPPING = 8
"""Clipping counts this many times its squared error, since the largest values tend to be those that matter."""
_POSITIONS, _FEWEST_POSITIONS, _PRODUCTS = 768, 160, 2e8
"""How many positions of one image are used, since neighbouring ones say much the same. Long filters get fewer, so that
their Hessian takes about so many products for each image."""


class Observer(Protocol):
    """Gathers a statistic of one tensor over the samples."""

    def update(self, array: Array) -> None: ...


class MinMax:
    """Observes the range of a tensor's values, widened to include 0. `dtype` is their type."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self.dtype: np.dtype[np.generic] | None = None

    def update(self, array: Array) -> None:
        self.low, self.high = float(array.min(initial=self.low)), float(array.max(initial=self.high))
        self.dtype = array.dtype

    @property
    def peak(self) -> float:
        return math.inf if math.isnan(self.high) else max(-self.low, self.high)


class ValueCount:
    """Counts a tensor's values."""

    count = 0

    def update(self, array: Array) -> None:
        self.count += array.size


class Histogram:
    """Observes the distribution of a tensor's values, in bins about 0 whose width doubles whenever a value needs it."""

    def __init__(self) -> None:
        self._ends, self._reach, self._counts = MinMax(), 2.0**-100, np.zeros(_BINS)

    def update(self, array: Array) -> None:
        self._ends.update(array)
        if not self._ends.peak < 1e30:
            return
        while self._reach < self._ends.peak:
            self._reach, self._counts = 2 * self._reach, np.pad(self._counts.reshape(-1, 2).sum(1), _BINS // 4)
        bins = array * np.float32(_BINS / 2 / self._reach) + np.float32(_BINS / 2)
        self._counts += np.bincount(np.minimum(bins, _BINS - 1).astype(np.intp).ravel(), minlength=_BINS)

    def choose_grid(self) -> Grid | None:
        """Return the int8 grid with the least squared error, if there is one. It may clip rare values."""
        if not 1e-30 < self._ends.peak < 1e30:
            return None
        ends, shares = (self._ends.low, self._ends.high), np.geomspace(1, 1 / 16, 25)
        values = np.clip((np.arange(_BINS) * 2 + 1 - _BINS) * self._reach / _BINS, *ends)
        lows, highs = (np.unique(end * shares) for end in ends)
        below = np.square(np.maximum(lows[:, None] - values, 0)) @ self._counts
        above = np.square(np.maximum(values - highs[:, None], 0)) @ self._counts
        steps = (highs - lows[:, None]) / 255
        errors = _CLIPPING * (below[:, None] + above) + steps**2 / 12 * self._counts.sum()
        row, column = np.unravel_index(errors.argmin(), errors.shape)
        scale = float(np.float32(steps[row, column]))
        return Grid(scale, int(np.rint(-lows[row] / scale)) - 128)


class Hessian:
    """Observes the second moments of what a convolution's filters are multiplied by, which GPTQ needs."""

    def __init__(self, conv: Conv, weight_shape: Sequence[int], has_moments: bool = True) -> None:
        self._conv, self._kernel, length = conv, weight_shape[2:], math.prod(weight_shape[1:])
        self._shape = conv.group, length
        self._moments = np.zeros((length, length), np.float32) if has_moments else None
        self._waiting: list[Array] = []

    def update(self, array: Array) -> None:
        self._accumulate(np.ascontiguousarray(unfold(self._conv, array, self._kernel)[:, 0]))

    def make_gptq(self) -> Gptq | None:
        """Return the quantizer for these inputs, or None if they are not finite."""
        self._flush()
        if (matrix := self._compute_matrix()) is None or not np.isfinite(matrix).all():
            return None
        try:
            return Gptq.from_hessian(matrix)
        except np.linalg.LinAlgError:
            return None

    def _accumulate(self, rows: Array) -> None:
        """Add rows to the moments, in batches that are worth a pass over that matrix."""
        if self._moments is not None:
            self._waiting.append(rows)
            if sum(map(len, self._waiting)) >= len(self._moments):
                self._flush()

    def _flush(self) -> None:
        if self._moments is not None and self._waiting:
            rows, self._waiting = np.concatenate(self._waiting), []
            self._moments += rows.T @ rows

    def _compute_matrix(self) -> Array | None:
        return self._moments


class CentredHessian(Hessian):
    """Observes the mean and the covariance, for a layer whose bias can take up the error at the mean input.

    It looks at only some positions of each sample.
    """

    def __init__(self, conv: Conv, weight_shape: Sequence[int], has_moments: bool) -> None:
        super().__init__(conv, weight_shape, has_moments)
        self._count, self._sums, self._random = 0, np.zeros(self._shape), np.random.default_rng(0)
        self._origin: Array | None = None
        affordable = int(_PRODUCTS / self._shape[1] ** 2) if has_moments else 0
        self._positions = min(max(affordable, _FEWEST_POSITIONS), _POSITIONS)

    def update(self, array: Array) -> None:
        if len(rows := sample_windows(self._conv, array, self._kernel, self._positions, self._random)):
            self._count += len(rows)
            self._sums += rows.sum(0)
            if self._origin is None:  # about a point near the mean, float32 is exact enough
                self._origin = rows[:, 0].mean(0)
            self._accumulate(rows[:, 0] - self._origin)

    def mean(self) -> Array:
        """Return the mean input of a filter, for each group."""
        return (self._sums / max(self._count, 1)).astype(np.float32)

    def _compute_matrix(self) -> Array | None:
        if self._moments is None or self._origin is None:
            return None
        offset = self.mean()[0] - self._origin
        matrix, self._moments = self._moments, None
        for row, share in zip(matrix, offset * np.float32(self._count)):  # which needs no second matrix
            row -= share * offset
        return matrix


class InputMean:
    """Observes the mean of what a convolution's filters are multiplied by, at some positions of each sample."""

    def __init__(self, conv: Conv, weight_shape: Sequence[int]) -> None:
        self._conv, self._kernel, self._random = conv, weight_shape[2:], np.random.default_rng(0)
        self._count, self._squares, self._sums = 0, 0.0, np.zeros((conv.group, math.prod(weight_shape[1:])))

    def update(self, array: Array) -> None:
        rows = sample_windows(self._conv, array, self._kernel, _POSITIONS, self._random)
        self._count += len(rows)
        self._sums += rows.sum(0, np.float64)
        self._squares += float(np.square(rows, dtype=np.float64).sum())

    def estimate(self) -> Array:
        """Return each group's mean, shrunk towards 0 by the share of it that chance explains (James and Stein)."""
        mean = self._sums / max(self._count, 1)
        if self._count < 2 or not (power := float(np.square(mean).sum())):
            return np.zeros(mean.shape, np.float32)
        by_chance = (self._squares / self._count - power) / (self._count - 1)
        return np.asarray(mean * max(1 - by_chance / power, 0), np.float32)


def measure_bias_shift(errors: Array, mean: Array) -> Array:
    """Return what a weight's `errors`, with a row for each filter, take from the results at each group's mean input."""
    return np.asarray(errors.reshape(len(mean), -1, errors.shape[1]) @ mean[:, :, None]).reshape(-1)


def unfold(conv: Conv, x: Array, kernel: Sequence[int]) -> Array:
    """Return the windows of `x` that a convolution reads, as [positions, groups, filter size]."""
    shape = conv.group, x.shape[1] // conv.group * math.prod(kernel)
    return extract_patches(conv, x, kernel).reshape(-1, *shape) if x.size else np.zeros((0, *shape), np.float32)


def sample_windows(conv: Conv, x: Array, kernel: Sequence[int], most: int, random: np.random.Generator) -> Array:
    """Return at most so many of the windows that `unfold` gives, and only finite ones."""
    if x.size and (count := math.prod((view := view_windows(conv, x, kernel)).shape[:3])) > most:
        chosen = np.unravel_index(np.sort(random.choice(count, most, replace=False)), view.shape[:3])
        rows = view[chosen].reshape(most, conv.group, -1)
    else:
        rows = unfold(conv, x, kernel)
    return np.asarray(rows if np.isfinite(x).all() else rows[np.isfinite(rows).all((1, 2))], np.float32)
