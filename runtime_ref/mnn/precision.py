"""Rounds to half precision as the runtime's ARM backend does, in arrays that stay float32."""

from __future__ import annotations

import numpy as np

from onnx2mnn.schema.lazy import Array

LARGEST_HALF = 65504.0
_SENTINEL = 1e9
"""A number this large is a mask or a bound. Clamping it is no loss."""
_EXPONENT_BITS, _LEAST_NORMAL, _BEYOND = map(np.int32, (0x7F800000, 0x38800000, 0x47800000))
_DROPPED_BITS = np.float32(1.5 * 2**13)
_SMALL, _CACHED = 2048, 1 << 16


def round_to_half(x: Array) -> Array:
    """Round `x` to the 11 bits of half precision, whatever its size. Beyond a few values this beats NumPy's cast."""
    if x.size <= _SMALL:
        return np.asarray(x).astype(np.float16).astype(np.float32)
    flat = x.reshape(-1)
    result, bits = np.empty(x.size, np.float32), np.empty(min(x.size, _CACHED), np.int32)
    for start in range(0, x.size, _CACHED):  # the five passes then cost one trip through memory
        part, rounded = flat[start : start + _CACHED], result[start : start + _CACHED]
        exponents = np.bitwise_and(part.view(np.int32), _EXPONENT_BITS, out=bits[: len(part)])
        power = np.clip(exponents, _LEAST_NORMAL, _BEYOND, out=exponents).view(np.float32)
        power *= _DROPPED_BITS
        np.add(part, power, out=rounded)
        rounded -= power
    return result.reshape(x.shape)


class HalfRounder:
    """Rounds float arrays, and remembers any overflow and the largest error since the last `take_losses`.

    With `headroom`, the largest number is that many times smaller, as if all values were that many times larger.
    """

    def __init__(self, half: bool, headroom: float, keeps_losses: bool) -> None:
        self.half, self.largest, self._keeps_losses = half, np.float32(LARGEST_HALF / headroom), keeps_losses
        self._overflowed, self._error = False, 0.0

    def round(self, array: Array) -> Array:
        """Round what a half-precision kernel computes. What does not fit becomes infinite."""
        if array.dtype != np.float32 or not array.size:
            return array
        result = round_to_half(array)
        if not self._fits(result):
            result = np.where(np.abs(result) > self.largest, result * np.float32(np.inf), result)
            self._overflowed |= bool((np.isinf(result) & np.isfinite(array)).any())
        if self._keeps_losses:
            self._note_error(array.reshape(-1), result.reshape(-1))
        return result

    def convert(self, array: Array) -> Array:
        """Round a float32 tensor that a half-precision kernel is given. What does not fit is clamped, infinity too."""
        if array.dtype == np.float32 and array.size and not self._fits(array):
            sizes = np.abs(array)
            self._overflowed |= bool(((sizes > self.largest) & (sizes < _SENTINEL)).any())
            array = np.asarray(np.clip(array, -self.largest, self.largest))
        return self.round(array)

    def take_losses(self) -> tuple[bool, float]:
        losses = self._overflowed, self._error
        self._overflowed, self._error = False, 0.0
        return losses

    def _fits(self, array: Array) -> bool:
        return bool(-self.largest <= array.min() and array.max() <= self.largest)

    def _note_error(self, before: Array, after: Array) -> None:
        if not (finite := np.isfinite(after)).all():
            before, after = before[finite], after[finite]
        if peak := np.abs(before).max(initial=0):  # scaled, so that the squares of tiny values do not vanish
            error = np.linalg.norm((after - before) / peak) / np.linalg.norm(before / peak)
            self._error = max(self._error, float(error))
