"""Gathers, over all runs, the metrics by which a user judges a lossy model, and checks their limits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.compare import find_value_range, is_exact
from onnx2mnn.converter.accuracy.relative_error import RelativeError, measure_relative_error
from onnx2mnn.schema.lazy import Array

_USUAL = ("rel_l2", "cosine", "psnr", "top1", "top5", "iou")


class Metric(NamedTuple):
    """Holds a figure of one output over all runs. `value` is None if the output has no such figure."""

    output: str
    name: str
    value: float | None
    limit: float | None

    @property
    def problem(self) -> str:
        if self.limit is None or self.value is None:
            return ""
        if self.name in ("rel_l2", "error"):
            return "" if self.value <= self.limit else f"{self.name} is {self.value:.4g}, above {self.limit:g}"
        return "" if self.value >= self.limit else f"{self.name} is {self.value:.6g}, below {self.limit:g}"


class Metrics:
    """Gathers the metrics of one output.

    Shares and `error` are over all runs together; the others are the worst run's.
    """

    def __init__(self, output: str, limits: Mapping[str, float]) -> None:
        self._output, self._limits = output, limits
        self._worst: dict[str, float] = {}
        self._error = RelativeError()
        self._counts: dict[str, tuple[float, float]] = {}

    def add(self, got: Array, want: Array, rel_l2: float | None, cosine: float | None) -> None:
        """Add one run to the metrics, with the two figures that its comparison has found already."""
        if rel_l2 is None or cosine is None or not want.size:
            return
        exact = is_exact(want.dtype)
        got, want = (np.asarray(array, np.float64 if exact else np.float32) for array in (got, want))
        for name in dict.fromkeys([*_USUAL, *self._limits]):
            asked = name in self._limits
            if name == "error":
                self._error.add(got, want)
            elif name == "iou" or name.startswith("top"):
                counts = (
                    _count_iou(got, want, exact, asked)
                    if name == "iou"
                    else _count_top(got, want, exact, int(name[3:]))
                )
                if counts:
                    hits, total = self._counts.get(name, (0, 0))
                    self._counts[name] = hits + counts[0], total + counts[1]
            elif asked or not exact:
                value = _compute_psnr(got, want) if name == "psnr" else rel_l2 if name == "rel_l2" else cosine
                self._worst[name] = (max if name == "rel_l2" else min)(self._worst.get(name, value), value)

    def __iter__(self) -> Iterator[Metric]:
        values = self._worst | {name: hits / total if total else 1.0 for name, (hits, total) in self._counts.items()}
        values |= {"error": self._error.value()} if "error" in self._limits else {}
        for name in dict.fromkeys([*_USUAL, *self._limits]):
            if name in values or name in self._limits:
                yield Metric(self._output, name, values.get(name), self._limits.get(name))


def _compute_psnr(got: Array, want: Array) -> float:
    """Return the peak signal-to-noise ratio in decibels, with the range of the expected values as the peak."""
    level = find_value_range(want)
    with np.errstate(all="ignore"):
        gaps = (got - want)[np.abs(want) < level.mask]
        noise = float(np.mean(np.square(gaps, dtype=np.float64))) if gaps.size else 0.0
        peak = level.high - level.low or level.peak
        return float(10 * np.log10(np.float64(peak) ** 2 / noise)) if noise else math.inf


def _count_top(got: Array, want: Array, exact: bool, k: int) -> tuple[int, int] | None:
    """Count how many of the expected k best classes are among the file's k best, and how many there are."""
    if exact:  # these are labels already
        return (int(np.count_nonzero(got == want)), want.size) if k == 1 else None
    axis = 1 if want.ndim == 4 else -1
    if not want.ndim or want.shape[axis] <= k:
        return None
    got, want = (np.moveaxis(array, axis, -1) for array in (got, want))
    chosen = np.take_along_axis(want, np.argpartition(-got, k - 1)[..., :k], -1)
    kth_best = -np.partition(-want, k - 1)[..., k - 1 : k]
    return int(np.count_nonzero(chosen >= kth_best)), chosen.size  # classes with equal scores stand for each other


def _count_iou(got: Array, want: Array, exact: bool, asked: bool) -> tuple[int, int] | None:
    """Return the intersection and the union of two masks.

    Probabilities are cut at 0.5, and logits, if `asked`, at 0.
    """
    if not exact:
        probabilities = bool(want.min() >= 0 and want.max() <= 1)
        if not (asked or (probabilities and want.ndim > 2)):
            return None
        got, want = (array > (0.5 if probabilities else 0) for array in (got, want))
    return int(np.count_nonzero((got == want) & (want != 0))), int(np.count_nonzero((got != 0) | (want != 0)))


def measure_logits(got: Array, wanted: Array) -> tuple[float, float, float]:
    """Return the worst relative error of rows of logits, their mean KL divergence, and their top-1 agreement."""
    errors, divergences = [], []
    for rows in zip(got, wanted):
        ours, theirs = (row - row.mean(dtype=np.float64) for row in rows)  # a softmax ignores a shared offset
        errors.append(measure_relative_error(ours, theirs))
        ours, theirs = (row - np.logaddexp.reduce(row) for row in (ours, theirs))
        divergences.append(max(np.exp(theirs) @ (theirs - ours), 0))
    return float(np.max(errors)), float(np.mean(divergences)), float(np.mean(got.argmax(1) == wanted.argmax(1)))
