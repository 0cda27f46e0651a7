"""Whether two tensors agree, and by how much they miss."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.schema.lazy import Array

_LEAST_PROBABILITY = 1e-25
_CHUNK = 1 << 16  # float64 copies of whole tensors would take ten times their memory
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-3, 1e4  # above that are masks and sentinels, which say nothing of the other values


class Tolerance(NamedTuple):
    """What counts as agreement. A float passes within `atol + rtol * |expected|`; an integer only within `atol`.

    Without `atol`, the floor is `share` of the tensor's largest value, because MNN's vector kernels approximate exp,
    tanh and erf. With `rel_l2`, only `|got - expected| / |expected|` over the whole tensor counts.
    """

    rtol: float = 1e-3
    share: float = 2e-4
    atol: float | None = None
    rel_l2: float | None = None
    ratio: float | None = None
    """For probabilities: how far even a tiny one may be off, as a share of itself."""


class Comparison(NamedTuple):
    """How two tensors compare. `problem` is empty if they agree; the figures are None if shapes or types differ."""

    problem: str
    max_abs: float | None = None
    max_rel: float | None = None
    cosine: float | None = None
    rel_l2: float | None = None
    error: float = math.inf
    """The one figure that compares across tensors: the largest difference as a share of the largest value, which shows
    a few wrong elements, or the relative L2 error, which shows many slightly wrong ones; whichever is more."""


def is_exact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or dtype.name.startswith(("int", "uint"))  # int4 and its kin have the kind "V"


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSUc"


def compare(got: Array, want: Array, tolerance: Tolerance) -> Comparison:
    if got.shape != want.shape:
        return Comparison(f"shape {list(got.shape)}, expected {list(want.shape)}")
    exact = is_exact(want.dtype)
    if is_exact(got.dtype) != exact:
        return Comparison(f"type {got.dtype}, expected {want.dtype}")
    with np.errstate(all="ignore"):
        return _compare(got, want, tolerance._replace(rtol=0, share=0, rel_l2=None) if exact else tolerance)


def _compare(got: Array, want: Array, tolerance: Tolerance) -> Comparison:
    peak = max((float(np.abs(y).max(initial=0, where=np.isfinite(y))) for (y,) in _chunks(want)), default=0)
    scale = min(max(peak, _SMALLEST_SCALE), _LARGEST_SCALE)
    atol = tolerance.share * scale if tolerance.atol is None else tolerance.atol
    wrong, first, special, largest, sums = 0, 0, False, np.zeros(3), np.zeros(4)
    for number, (x, y) in enumerate(_chunks(got, want)):
        finite = np.isfinite(x) & np.isfinite(y)
        bad = np.zeros(x.shape, bool)
        if not finite.all():
            bad = ~(finite | (x == y) | (np.isnan(x) & np.isnan(y)))
            special, x, y = special or bool(bad.any()), np.where(finite, x, 0), np.where(finite, y, 0)
        gap, size = np.abs(x - y), np.abs(y)
        if tolerance.rel_l2 is None:
            bad |= gap > atol + tolerance.rtol * size
        if tolerance.ratio is not None:
            off = gap / np.maximum(np.maximum(size, np.abs(x)), _LEAST_PROBABILITY)
            bad |= off > tolerance.ratio
            largest[2] = off.max(initial=largest[2], where=off > tolerance.ratio)
        first = first if wrong else number * _CHUNK + int(bad.argmax())
        wrong += int(np.count_nonzero(bad))
        relative = (gap / np.maximum(size, Tolerance().share * scale)).max()
        largest = np.maximum(largest, [gap.max(), relative, (gap / np.maximum(size, scale)).max()])
        sums += [np.einsum("i,i", a, b) for a, b in ((x, x), (y, y), (x, y), (gap, gap))]
    xx, yy, xy, gg = map(float, sums)
    cosine = xy / math.sqrt(xx) / math.sqrt(yy) if xx and yy else float(xx == yy)
    rel_l2 = math.sqrt(gg / yy) if yy else math.inf if gg else 0.0
    problem = _first_difference(got, want, wrong, first) if wrong else ""
    if not wrong and tolerance.rel_l2 is not None and not rel_l2 <= tolerance.rel_l2:
        problem = f"relative L2 error {rel_l2:.3g}, above {tolerance.rel_l2:g}"
    max_abs, max_rel, error = (math.inf,) * 3 if special else map(float, largest)
    spread = math.sqrt(gg / max(yy, want.size * _SMALLEST_SCALE**2)) if gg else 0.0
    return Comparison(problem, max_abs, max_rel, cosine, rel_l2, max(error, spread))


def _chunks(*arrays: Array) -> Iterator[list[Array]]:
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _CHUNK):
        yield [array[start : start + _CHUNK].astype(np.float64) for array in flat]


def _first_difference(got: Array, want: Array, count: int, first: int) -> str:
    at = tuple(map(int, np.unravel_index(first, want.shape)))
    digits = 20 if is_exact(want.dtype) else 7
    values = f"{float(got[at]):.{digits}g}, expected {float(want[at]):.{digits}g}"
    return f"{count:,} of {want.size:,} values differ, first at {list(at)}: {values}"
