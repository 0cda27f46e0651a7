"""Finds how far rounding alone moves a model's values, by adding noise of that size to every node's result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from onnx2mnn.converter.accuracy.compare import find_value_range, is_exact
from onnx2mnn.converter.verify.diagnosis.operators import EXACT, LINEAR, QUANTISERS, NodeRoles, is_sum
from onnx2mnn.converter.verify.diagnosis.tracing import PairedRun
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.onnx.halves import is_half, narrow, wide
from onnx2mnn.schema.lazy import Array

_PAIRS = 4
_DEVIATIONS = 10  # in the most that a sound node may add
_REACH = 2  # a miss may be this many times the movement: both sides round, and the noise is a small sample


def run_with_noise(
    run: PairedRun, part: ModelProto, feeds: dict[str, Any], rounding: float
) -> Iterator[dict[str, Any]]:
    """Yield the outputs of `part` under several noises.

    Each is followed by its negative, so that one of them flips a tie.
    """
    roles = NodeRoles(run.onnx.proto.graph.node, run.feeds)
    for seed in range(_PAIRS):
        for sign in (1, -1):
            noise = _NoiseInjector(sign * rounding / _DEVIATIONS, seed, roles)
            with suppress(CannotVerifyError):  # a flipped tie may lead to something that cannot be run
                yield run.run_part(part, feeds, noise)


class _NoiseInjector:
    def __init__(self, deviation: float, seed: int, roles: NodeRoles) -> None:
        self._deviation, self._rng, self._roles = np.float32(deviation), np.random.default_rng(seed), roles

    def __call__(self, node: NodeProto, inputs: list[Any], compute: Callable[[list[Any]], Any]) -> Any:
        if self._roles.must_be_exact(node):
            return compute(inputs)
        if node.op_type in QUANTISERS:  # these round their own quotient
            return compute([self._add_noise(x, False) for x in inputs])
        result = compute(inputs)
        if node.op_type in EXACT:
            return result
        results = result if isinstance(result, tuple) else (result,)
        terms = _measure_terms(inputs, compute) if node.op_type in LINEAR and _is_rounded(results[0]) else np.inf
        return tuple(self._add_noise(y, is_sum(node), terms) for y in results)

    def _add_noise(self, value: Any, summed: bool, terms: Array | float = np.inf) -> Any:
        """Add noise of the size of rounding to a float value.

        A sum rounds by the size of the other results, or by that of its own `terms` if they are smaller.
        """
        if not _is_rounded(value):
            return value
        x = np.asarray(wide(value))
        size = np.abs(x)
        if summed and x.size:
            ordinary = size < find_value_range(x).mask
            size = np.maximum(size, np.fmin(terms, size.mean(where=ordinary) if ordinary.any() else 0))
        exact = has_few_digits(x) | ~np.isfinite(x)
        noisy = x + self._deviation * size * self._rng.standard_normal(x.shape, np.float32)
        return narrow(np.where(exact, x, noisy), value)


def _is_rounded(value: Any) -> bool:
    """Tell whether a value has the rounding of float32. A model has doubles where that would be too much."""
    return isinstance(value, np.ndarray | np.generic) and (value.dtype == np.float32 or is_half(value))


def _measure_terms(inputs: list[Any], compute: Callable[[list[Any]], Any]) -> Array:
    result = compute([np.abs(wide(x)) if _is_rounded(x) else x for x in inputs])
    return np.asarray(np.abs(result[0] if isinstance(result, tuple) else result))


def has_few_digits(x: Array) -> Array:
    """Tell which elements have as few digits as 0, 1 or 0.5.

    Those are almost always exact, and a tie on one is a true tie.
    """
    with np.errstate(over="ignore"):
        return np.asarray(np.asarray(x, np.float32).view(np.uint32) & 0xFFFF == 0)


class Movement:
    """Records how far noise has moved each element of one value from its `clean` result."""

    def __init__(self, clean: Array) -> None:
        self._clean, self._farthest, self._norm, self._reshaped = clean, np.zeros(clean.shape), 0.0, False

    def add(self, noisy: Array) -> None:
        if noisy.shape != self._clean.shape:
            self._reshaped = True
            return
        gaps = compute_distances(noisy, self._clean)
        gaps[np.isinf(gaps)] = 0
        self._farthest, self._norm = np.maximum(self._farthest, gaps), max(self._norm, _norm(gaps))

    def covers(self, a: Array, b: Array, negligible: float) -> bool:
        """Tell whether noise moves the value as far as `a` is from `b`, and in the same elements.

        A gap up to `negligible`, as a share of the largest value, needs no cause. Where noise moves most elements,
        which of them move in a given run is chance, so only the distance counts. Noise explains no NaN or infinity.
        """
        if is_exact(a.dtype) != is_exact(b.dtype):
            return False
        if not a.shape == b.shape == self._clean.shape:
            return self._reshaped
        gaps = compute_distances(a, b)
        if not np.isfinite(gaps).all():
            return False
        floor = (
            0 if is_exact(b.dtype) else negligible * np.maximum(find_value_range(b).peak, np.abs(b.astype(np.float64)))
        )
        missing = gaps > floor
        missing = missing if missing.any() else gaps > 0
        moved = self._farthest > np.where(missing, gaps, gaps[missing].mean() if missing.any() else 0) / 100
        in_place = moved[missing].all() or (moved.mean() > 0.5 and not is_exact(b.dtype))
        return bool(in_place and _norm(gaps[missing]) <= _REACH * self._norm)


def compute_distances(a: Array, b: Array) -> Array:
    """Return the distance of each pair of elements, which is infinite if only one of them is NaN."""
    x, y = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf)
    return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, gaps)


def _norm(gaps: Array) -> float:
    return float(np.linalg.norm(gaps))
