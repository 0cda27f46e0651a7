"""Tells whether two tensors agree, and by how much they miss."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.schema.lazy import Array

_LEAST_PROBABILITY = 1e-25
_CHUNK = 1 << 16  # float64 copies of whole tensors would take ten times their memory
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-3, 1e4
_LEAST_MASK, _LEAST_LONE_MASK, _MOST_MASK_LEVELS = 64, 9e3, 4
_FEWEST_FOR_OFFSET, _FEWEST_FOR_MEAN = 3, 8


class Tolerance(NamedTuple):
    """Says what counts as agreement between two tensors.

    A float passes within `atol + rtol * |expected|`; an integer only within `atol`. Without `atol`, the floor is
    `share` of the tensor's largest value, because MNN's vector kernels approximate exp, tanh and erf. With `rel_l2`,
    only `|got - expected| / |expected|` over the whole tensor counts.
    """

    rtol: float = 1e-3
    share: float = 2e-4
    atol: float | None = None
    rel_l2: float | None = None
    ratio: float | None = None
    """For probabilities: how far even a tiny one may be off, as a share of itself."""
    offset: float | None = None
    """If set, sizes are measured from an offset that all values share, and only this share of the offset is allowed."""


class TensorComparison(NamedTuple):
    """Says how two tensors compare.

    `problem` is empty if they agree; the figures are None if shapes or types differ.
    """

    problem: str
    max_abs: float | None = None
    max_rel: float | None = None
    cosine: float | None = None
    rel_l2: float | None = None
    error: float = math.inf
    """The one figure that compares across tensors: the largest difference as a share of the largest value, which shows
    a few wrong elements, or the relative L2 error, which shows many slightly wrong ones; whichever is more."""


class ValueRange(NamedTuple):
    """Gives the range of a tensor's ordinary values: the finite ones of a magnitude below `mask`."""

    low: float
    high: float
    mask: float = math.inf

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def find_value_range(array: Array) -> ValueRange:
    """Find the range of a tensor's values, leaving out masks: a few large levels, far above all the rest."""
    whole = _find_range_below(array, math.inf)
    if whole.peak < _LEAST_MASK:
        return whole
    exponents = (np.frexp(np.abs(y[np.isfinite(y)]) + 1e-30)[1] + 128 for (y,) in _read_chunks(array))
    octaves = np.flatnonzero(sum(np.bincount(found, minlength=1200) for found in exponents)) - 128
    for below, above in itertools.pairwise(octaves.tolist()):
        if above - below > 3 and 2.0**above > _LEAST_MASK:
            rest = _find_range_below(array, 2.0 ** (above - 1))
            masked = [y[np.isfinite(y) & (np.abs(y) >= rest.mask)] for (y,) in _read_chunks(array)]
            large = np.sort(np.concatenate(masked))
            width = 2 * rest.peak + 1e-6 * np.abs(large[1:])
            levels = np.split(large, 1 + np.flatnonzero(np.diff(large) > width)[:_MOST_MASK_LEVELS])
            tight = all(np.ptp(level) <= 4 * rest.peak + 1e-6 * abs(level[0]) for level in levels)
            repeated = large.size > len(levels) or np.abs(large).min() >= _LEAST_LONE_MASK
            if len(levels) <= _MOST_MASK_LEVELS and tight and repeated:
                return rest
    return whole


def _find_range_below(array: Array, mask: float) -> ValueRange:
    if mask == math.inf and array.dtype == np.float32 and array.size:
        whole = ValueRange(float(array.min()), float(array.max()))
        if math.isfinite(whole.high - whole.low):
            return whole
    low, high = math.inf, -math.inf
    for (y,) in _read_chunks(array):
        ordinary = np.abs(y) < mask
        low, high = y.min(initial=low, where=ordinary), y.max(initial=high, where=ordinary)
    return ValueRange(float(low), float(high), mask) if low <= high else ValueRange(0, 0, mask)


def clamp_scale(peak: float) -> float:
    """Return the size that a tensor with this peak counts as having, of which a tolerance allows a share."""
    return min(max(peak, _SMALLEST_SCALE), _LARGEST_SCALE)


def is_exact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or dtype.name.startswith(("int", "uint"))  # int4 and its kin have the kind "V"


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSUc"


def compare(got: Array, want: Array, tolerance: Tolerance) -> TensorComparison:
    if got.shape != want.shape:
        return TensorComparison(f"shape {list(got.shape)}, expected {list(want.shape)}")
    exact = is_exact(want.dtype)
    if is_exact(got.dtype) != exact:
        return TensorComparison(f"type {got.dtype}, expected {want.dtype}")
    with np.errstate(all="ignore"):
        return _compare(got, want, tolerance._replace(rtol=0, share=0, rel_l2=None, ratio=None) if exact else tolerance)


def compare_quickly(got: Array, want: Array) -> TensorComparison | None:
    """Compute just `error` and `max_abs`, many times faster than `compare`.

    The result is None unless both are ordinary float32 tensors.
    """
    if not (got.dtype == want.dtype == np.float32 and got.shape == want.shape and want.size):
        return None
    level, scale = find_value_range(want), max(-float(want.min()), float(want.max()), _SMALLEST_SCALE)
    with np.errstate(all="ignore"):
        gaps, values = (got - want).reshape(-1), want.reshape(-1)
        largest, gg, yy = max(-float(gaps.min()), float(gaps.max())), float(gaps @ gaps), float(values @ values)
    if level.mask < math.inf or not math.isfinite(gg + yy):
        return None
    overall = _divide_norms(gg, max(yy, want.size * _SMALLEST_SCALE**2))
    return TensorComparison("", largest, error=max(largest / scale, overall))


def _compare(got: Array, want: Array, tolerance: Tolerance) -> TensorComparison:
    level = find_value_range(want)
    scale, centre = max(level.peak, _SMALLEST_SCALE), 0.0
    has_offset = want.size >= _FEWEST_FOR_OFFSET and 0 < level.high - level.low < level.peak / 2
    if tolerance.offset is not None and has_offset:
        centre = (level.low + level.high) / 2
    spread = clamp_scale(level.peak - abs(centre))
    atol = tolerance.share * spread if tolerance.atol is None else tolerance.atol
    atol += min(tolerance.offset or 0, tolerance.rtol) * abs(centre)
    needs_norms = tolerance.rel_l2 is not None or level.mask < math.inf
    wrong, first, special, largest, sums, norms = 0, 0, False, np.zeros(3), np.zeros(4), _Norms(level)
    for number, (x, y) in enumerate(_read_chunks(got, want)):
        finite = np.isfinite(x) & np.isfinite(y)
        bad = np.zeros(x.shape, bool)
        if not finite.all():
            bad = ~(finite | (x == y) | (np.isnan(x) & np.isnan(y)))
            special, x, y = special or bool(bad.any()), np.where(finite, x, 0), np.where(finite, y, 0)
        gap, size = np.abs(x - y), np.abs(y)
        if tolerance.rel_l2 is None:
            bad |= gap > atol + tolerance.rtol * (np.abs(y - centre) if centre else size)
        elif level.mask < math.inf:
            bad |= (size >= level.mask) & (gap > tolerance.rel_l2 * size)
        if tolerance.ratio is not None:
            off = gap / np.maximum(np.maximum(size, np.abs(x)), _LEAST_PROBABILITY)
            bad |= off > tolerance.ratio
            largest[2] = off.max(initial=largest[2], where=off > tolerance.ratio)
        first = first if wrong else number * _CHUNK + int(bad.argmax())
        wrong += int(np.count_nonzero(bad))
        relative = (gap / np.maximum(size, Tolerance().share * min(scale, _LARGEST_SCALE))).max()
        largest = np.maximum(largest, [gap.max(), relative, (gap / np.maximum(size, scale)).max()])
        sums += [np.einsum("i,i", a, b) for a, b in ((x, x), (y, y), (x, y), (gap, gap))]
        if needs_norms:
            norms.add(x, y, finite & (size < level.mask))
    xx, yy, xy, gg = map(float, sums)
    cosine = xy / math.sqrt(xx) / math.sqrt(yy) if xx and yy else float(xx == yy)
    problem = _describe_first_difference(got, want, wrong, first) if wrong else ""
    if not wrong and tolerance.rel_l2 is not None:
        judged = norms.relative_error() if tolerance.offset is None else norms.centred_error(tolerance.offset)
        if not judged <= tolerance.rel_l2:
            plain = norms.relative_error()
            found = f"{judged:.3g} about the mean" if plain <= tolerance.rel_l2 else f"{plain:.3g}"
            problem = f"relative L2 error {found}, above {tolerance.rel_l2:g}"
    max_abs, max_rel, error = (math.inf,) * 3 if special else map(float, largest)
    floored = max(yy, want.size * _SMALLEST_SCALE**2)
    overall = norms.relative_error(_SMALLEST_SCALE) if needs_norms else _divide_norms(gg, floored)
    return TensorComparison(problem, max_abs, max_rel, cosine, _divide_norms(gg, yy), max(error, overall))


class _Norms:
    """Sums over the ordinary values of two tensors, from which their relative L2 error follows."""

    def __init__(self, level: ValueRange) -> None:
        self._middle = (level.low + level.high) / 2  # taken off first, so that an offset does not cancel the digits
        self._sums = np.zeros(6)

    def add(self, x: Array, y: Array, ordinary: Array) -> None:
        if not ordinary.all():
            x, y = x[ordinary], y[ordinary]
        gap, near = x - y, y - self._middle
        squares = [np.einsum("i,i", values, values) for values in (gap, y, near)]
        self._sums += [y.size, gap.sum(), near.sum(), *squares]

    def relative_error(self, least_value: float = 0) -> float:
        count, _, _, gaps, values, _ = self._sums
        return _divide_norms(gaps, max(values, count * least_value**2))

    def centred_error(self, offset: float) -> float:
        """Return the error relative to the values' variation about their mean.

        A shift that they all share may also use `offset` of their size.
        """
        count, gap_sum, near_sum, gaps, values, nears = self._sums
        if count < _FEWEST_FOR_MEAN:
            return self.relative_error()
        variation = nears - near_sum**2 / count
        shifted = _divide_norms(gaps, max(variation, offset**2 * values))
        return max(shifted, _divide_norms(max(gaps - gap_sum**2 / count, 0), max(variation, 1e-8 * values)))


def _divide_norms(squares: float, of: float) -> float:
    """Return the ratio of two norms, given their squares."""
    return math.sqrt(squares / of) if of else math.inf if squares else 0.0


def _read_chunks(*arrays: Array) -> Iterator[list[Array]]:
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _CHUNK):
        yield [array[start : start + _CHUNK].astype(np.float64) for array in flat]


def _describe_first_difference(got: Array, want: Array, count: int, first: int) -> str:
    at = tuple(map(int, np.unravel_index(first, want.shape)))
    digits = 20 if is_exact(want.dtype) else 7
    values = f"{float(got[at]):.{digits}g}, expected {float(want[at]):.{digits}g}"
    return f"{count:,} of {want.size:,} values differ, first at {list(at)}: {values}"
