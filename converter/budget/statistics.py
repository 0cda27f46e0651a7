"""What the layers' inputs and results are like on the samples. Memory does not grow with their number."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from onnx2mnn.converter.budget.float_model import FloatModel, Layer, Place
from onnx2mnn.converter.budget.samples import Sample
from onnx2mnn.converter.runners.in_memory import make_executor
from onnx2mnn.schema.feedback import Feedback
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import Op
from onnx2mnn.transforms.ir.evaluation import patches
from onnx2mnn.transforms.ir.ops import Grid

Watcher = Callable[[Array], None]

_LONGEST_FILTER = 6144
"""A longer filter is rounded without feedback, since its moments would take too much memory."""
_MOMENTS_AT_ONCE = 1 << 27
"""The numbers that the moments of one pass over the samples may take."""
_POSITIONS = 768
"""How many positions of one image count towards the moments. Neighbouring ones say much the same."""
_KEPT_POSITIONS = 64
_BINS = 2048
_CLIPPING = 8
"""Clipping counts this many times its squared error, since the largest values tend to be those that matter."""


def watch(model: FloatModel, samples: Iterable[Sample], watchers: Iterable[tuple[Place | None, Watcher]]) -> None:
    """Run the samples, and show each watcher its tensor."""
    by_place: dict[Place | None, list[Watcher]] = defaultdict(list)
    for place, watcher in watchers:
        by_place[place].append(watcher)

    def observe(graph: str, _: Op, tensor: str, array: Array) -> None:
        for watcher in by_place.get((graph, tensor), ()):
            watcher(array)

    executor = make_executor(model.net)
    for sample in samples:
        executor.run(sample.feeds(), observe=observe)


class Inputs:
    """The mean and the moments of what the filters of a convolution are multiplied by."""

    def __init__(self, layer: Layer) -> None:
        assert layer.conv
        self._conv, self._kernel, length = layer.conv, layer.shape[2:], layer.values.shape[1]
        self._count, self._sums = 0, np.zeros((layer.conv.group, length))
        self._moments = np.zeros((length, length), np.float32) if has_moments(layer) else None
        self._origin: Array | None = None
        self._random = np.random.default_rng(0)
        self.kept: list[Array] = []

    def _positions(self, x: Array, most: int) -> Array:
        """[positions, groups, filter size]"""
        rows = patches(self._conv, x, self._kernel).reshape(-1, *self._sums.shape) if x.size else self._sums[None][:0]
        rows = rows[np.sort(self._random.choice(len(rows), most, replace=False))] if len(rows) > most else rows
        return np.asarray(rows if np.isfinite(rows).all() else rows[np.isfinite(rows).all((1, 2))], np.float32)

    def add(self, x: Array) -> None:
        rows = self._positions(x, _POSITIONS)
        self._count += len(rows)
        self._sums += rows.sum(0)
        if self._moments is not None and len(rows):
            if self._origin is None:  # about a point near the mean, float32 is exact enough
                self._origin = rows[:, 0].mean(0)
            centred = rows[:, 0] - self._origin
            self._moments += centred.T @ centred

    def keep(self, x: Array) -> None:
        """Set a few positions aside, to test roundings on."""
        if sum(map(len, self.kept)) < _POSITIONS:
            self.kept.append(self._positions(x, _KEPT_POSITIONS))

    def mean(self) -> Array:
        """[groups, filter size]"""
        return (self._sums / max(self._count, 1)).astype(np.float32)

    def feedback(self) -> Feedback | None:
        """From the covariance, since the bias takes up the error at the mean input."""
        if self._moments is None or self._origin is None or not np.isfinite(self._moments).all():
            return None
        mean = self.mean()[0]
        covariance = self._moments / np.float32(self._count)
        covariance -= np.outer(mean - self._origin, mean - self._origin)
        try:
            return Feedback.of(covariance)
        except np.linalg.LinAlgError:
            return None


def has_moments(layer: Layer) -> bool:
    return layer.is_dense and layer.values.shape[1] <= _LONGEST_FILTER


def in_passes(layers: Sequence[Layer]) -> Iterator[list[Layer]]:
    """The layers in groups whose moments fit in memory together."""
    group, size = list[Layer](), 0
    for layer in layers:
        own = layer.values.shape[1] ** 2 * has_moments(layer)
        if size + own > _MOMENTS_AT_ONCE:
            yield group
            group, size = [], 0
        group.append(layer)
        size += own
    yield group


class Range:
    """The values of a tensor: first their ends, then in a second pass their histogram."""

    def __init__(self) -> None:
        self._low = self._high = 0.0
        self._counts = np.zeros(_BINS)

    def widen(self, x: Array) -> None:
        self._low, self._high = float(x.min(initial=self._low)), float(x.max(initial=self._high))

    @property
    def is_usable(self) -> bool:
        return 1e-30 < self._high - self._low < 1e30

    def count(self, x: Array) -> None:
        if self.is_usable:
            bins = ((x - np.float32(self._low)) * np.float32((_BINS - 1) / (self._high - self._low)) + 0.5).astype(int)
            self._counts += np.bincount(bins.ravel(), minlength=_BINS)[:_BINS]

    def grid(self) -> Grid:
        """The grid with the least squared error. It may clip rare values, for finer steps."""
        values, shares = np.linspace(self._low, self._high, _BINS), np.geomspace(1, 1 / 16, 25)
        lows, highs = (np.unique(end * shares) for end in (self._low, self._high))
        below = np.square(np.maximum(lows[:, None] - values, 0)) @ self._counts
        above = np.square(np.maximum(values - highs[:, None], 0)) @ self._counts
        steps = (highs - lows[:, None]) / 255
        errors = _CLIPPING * (below[:, None] + above) + steps**2 / 12 * self._counts.sum()
        row, column = np.unravel_index(errors.argmin(), errors.shape)
        scale = float(np.float32(steps[row, column]))
        return Grid(scale, int(np.rint(-lows[row] / scale)) - 128)
