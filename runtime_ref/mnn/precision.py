"""Half precision, simulated by rounding what each op reads from the file and what it writes."""

from __future__ import annotations

import numpy as np

from onnx2mnn.schema.lazy import Array

_LARGEST, _SENTINEL = np.float32(65504), 1e9


class Precision:
    """Rounds float arrays, and remembers the worst that this did since the last `take_losses`."""

    def __init__(self, half: bool) -> None:
        self.half = half
        self._overflowed, self._error = False, 0.0

    def round(self, array: Array) -> Array:
        if not self.half or array.dtype != np.float32:
            return array
        rounded = array.astype(np.float16).astype(np.float32)
        before, after = array.reshape(-1), rounded.reshape(-1)
        finite = np.isfinite(after)
        if not finite.all():
            self._overflowed |= bool(np.isfinite(before[~finite]).any())
            before, after = before[finite], after[finite]
        if peak := np.abs(before).max(initial=0):  # scaled, so that the squares of tiny values do not vanish
            error = np.linalg.norm((after - before) / peak) / np.linalg.norm(before / peak)
            self._error = max(self._error, float(error))
        return rounded

    def load(self, array: Array) -> Array:
        """Round a stored array. The ARM backend clamps what it loads, which keeps `0 * mask` from becoming NaN.

        Only masks and sentinels get that here: a smaller constant that does not fit is a fault, and shows as one.
        """
        if self.half and array.dtype == np.float32 and (huge := np.abs(array) >= _SENTINEL).any():
            array = np.where(huge, np.copysign(_LARGEST, array), array)
        return self.round(array)

    def take_losses(self) -> tuple[bool, float]:
        losses = self._overflowed, self._error
        self._overflowed, self._error = False, 0.0
        return losses
