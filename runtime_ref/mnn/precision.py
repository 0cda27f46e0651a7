"""Half precision, simulated by rounding what each op reads from the file and what it writes."""

from __future__ import annotations

import numpy as np

from onnx2mnn.schema.lazy import Array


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

    def take_losses(self) -> tuple[bool, float]:
        losses = self._overflowed, self._error
        self._overflowed, self._error = False, 0.0
        return losses
