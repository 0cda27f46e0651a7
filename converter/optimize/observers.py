"""Gathers the statistics of calibration. The memory of none grows with the number of samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.evaluation import extract_patches
from onnx2mnn.transforms.ir.ops import Conv, Grid
from onnx2mnn.transforms.quantization.gptq import Gptq

_BINS = 2048
_CLIPPING = 8
"""Clipping counts this many times its squared error, since the largest values tend to be those that matter."""
_POSITIONS, _KEPT_POSITIONS = 768, 64
"""How many positions of one image are used, and how many are kept. Neighbouring ones say much the same."""


class Observer(Protocol):
    """Gathers a statistic of one tensor over the samples."""

    def update(self, array: Array) -> None: ...


class MinMax:
    """Observes the range of a tensor's values, widened to include 0.

    `count` is the number of values, and `dtype` their type.
    """

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self.count = 0
        self.dtype: np.dtype[np.generic] | None = None

    def update(self, array: Array) -> None:
        self.low, self.high = float(array.min(initial=self.low)), float(array.max(initial=self.high))
        self.count, self.dtype = self.count + array.size, array.dtype

    @property
    def peak(self) -> float:
        return math.inf if math.isnan(self.high) else max(-self.low, self.high)


class Histogram:
    """Observes the distribution of a tensor's values, within the range that an earlier pass has found."""

    def __init__(self, ends: MinMax) -> None:
        self._low, self._high, self._counts = ends.low, ends.high, np.zeros(_BINS)

    def update(self, array: Array) -> None:
        bins = ((array - np.float32(self._low)) * np.float32((_BINS - 1) / (self._high - self._low)) + 0.5).astype(int)
        self._counts += np.bincount(bins.ravel(), minlength=_BINS)[:_BINS]

    def choose_grid(self) -> Grid:
        """Return the int8 grid with the least squared error. It may clip rare values, for finer steps."""
        values, shares = np.linspace(self._low, self._high, _BINS), np.geomspace(1, 1 / 16, 25)
        lows, highs = (np.unique(end * shares) for end in (self._low, self._high))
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

    def update(self, array: Array) -> None:
        self._accumulate(np.ascontiguousarray(self._unfold(array)[:, 0]))

    def make_gptq(self) -> Gptq | None:
        """Return the quantizer for these inputs, or None if they are not finite."""
        if (matrix := self._compute_matrix()) is None or not np.isfinite(matrix).all():
            return None
        try:
            return Gptq.from_hessian(matrix)
        except np.linalg.LinAlgError:
            return None

    def _unfold(self, x: Array) -> Array:
        """Return the windows of `x` as [positions, groups, filter size]."""
        return (
            extract_patches(self._conv, x, self._kernel).reshape(-1, *self._shape)
            if x.size
            else np.zeros((0, *self._shape))
        )

    def _accumulate(self, rows: Array) -> None:
        if self._moments is not None:
            self._moments += rows.T @ rows

    def _compute_matrix(self) -> Array | None:
        return self._moments


class CentredHessian(Hessian):
    """Observes the mean and the covariance, for a layer whose bias can take up the error at the mean input.

    It looks at only some positions of each sample. While it `is_keeping`, it only sets a few aside, to test on.
    """

    def __init__(self, conv: Conv, weight_shape: Sequence[int], has_moments: bool) -> None:
        super().__init__(conv, weight_shape, has_moments)
        self._count, self._sums, self._random = 0, np.zeros(self._shape), np.random.default_rng(0)
        self._origin: Array | None = None
        self.is_keeping, self.kept = False, list[Array]()

    def update(self, array: Array) -> None:
        if self.is_keeping:
            if sum(map(len, self.kept)) < _POSITIONS:
                self.kept.append(self._sample_positions(array, _KEPT_POSITIONS))
        elif len(rows := self._sample_positions(array, _POSITIONS)):
            self._count += len(rows)
            self._sums += rows.sum(0)
            if self._origin is None:  # about a point near the mean, float32 is exact enough
                self._origin = rows[:, 0].mean(0)
            self._accumulate(rows[:, 0] - self._origin)

    def mean(self) -> Array:
        """Return the mean input of a filter, for each group."""
        return (self._sums / max(self._count, 1)).astype(np.float32)

    def _sample_positions(self, x: Array, most: int) -> Array:
        rows = self._unfold(x)
        rows = rows[np.sort(self._random.choice(len(rows), most, replace=False))] if len(rows) > most else rows
        return np.asarray(rows if np.isfinite(rows).all() else rows[np.isfinite(rows).all((1, 2))], np.float32)

    def _compute_matrix(self) -> Array | None:
        if self._moments is None or self._origin is None:
            return None
        offset = self.mean()[0] - self._origin
        return np.asarray(self._moments / np.float32(self._count) - np.outer(offset, offset))
