"""Choosing narrow codes for float weights. Nothing is read until the codes are."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from onnx2mnn.schema.lazy import Array, Lazy, Mapped, Sliced, cut
from onnx2mnn.schema.quantized import Quantized

_CACHED_ELEMENTS = 1 << 16
_REFINEMENTS = 3
_recent: WeakKeyDictionary[Lazy, Array] = WeakKeyDictionary()


class _PerRow(Lazy):
    """A few numbers measured from each row. The latest are kept, since codes, scales and zeros all need them."""

    def __init__(self, name: Hashable, measure: Callable[[Array], Array], source: Lazy, shape: Sequence[int]) -> None:
        super().__init__((source.shape[0], *shape), np.float32, ("rows", name, source.key))
        self.measure, self.source = measure, source

    def read(self) -> Array:
        result = _recent.get(self)
        if result is None:
            step = max(1, _CACHED_ELEMENTS * self.shape[0] // self.source.size)
            windows = map(np.ascontiguousarray, self.source.windows())
            with np.errstate(all="ignore"):
                parts = [self.measure(cut(w, 0, at, at + step)) for w in windows for at in range(0, len(w), step)]
            _recent.clear()
            result = _recent[self] = np.concatenate(parts).astype(np.float32).reshape(self.shape)
        return result


def row_powers(weight: Lazy) -> Lazy:
    """For each row, the least power of two above its magnitudes, shaped to broadcast."""

    def measure(rows: Array) -> Array:
        return np.asarray(np.ldexp(1.0, np.minimum(np.frexp(np.abs(rows.reshape(len(rows), -1)).max(1))[1], 127)))

    return _PerRow("powers", measure, weight, (1,) * (len(weight.shape) - 1))


class _Fitted(Quantized):
    def is_centred(self) -> bool:
        """Whether every zero is in the middle of the codes' range, answered without the work of fitting."""
        return False


def fitted(weight: Lazy, bits: int, block: int, half_scales: bool = False) -> Quantized:
    """A finite `weight` as a matrix of codes, with a scale and a zero for each `block` consecutive entries of a row."""
    rows, top = weight.shape[0], (1 << bits) - 1
    blocks = weight.reshape([rows, weight.size // rows // block, block])

    def measure(x: Array) -> Array:
        grids = _best_grids(x.reshape(-1, block), top)
        return _in_halves(grids, (top + 1) // 2) if half_scales else grids

    grids = _PerRow(("grids", bits, half_scales), measure, blocks, (blocks.shape[1], 2))
    scale, zero = Sliced(grids, 2, 0, 1), Sliced(grids, 2, 1, 2)
    codes = Mapped(("codes", bits), lambda *arrays: _codes(*arrays, top=top), [blocks, scale, zero], np.uint8)
    result = _Fitted(codes, scale, zero, bits, 0)
    result.half_scales = half_scales
    return result.in_rows()


def _in_halves(grids: Array, middle: int) -> Array:
    """The nearest grids whose scale, and whose value at the `middle` code, float16 holds."""
    centre = ((middle - grids[:, 1]) * grids[:, 0]).astype(np.float16).astype(np.float32)
    scale = np.maximum(grids[:, 0], np.maximum(np.abs(centre) * 2.0**-11, 2.0**-24)).astype(np.float16)
    return np.stack([scale, middle - centre / scale], 1)


def _codes(*arrays: Array, top: int) -> Array:
    x, scale, zero = arrays
    codes: Array = x / scale
    codes += zero
    return np.asarray(np.clip(np.rint(codes, out=codes), 0, top, out=codes))


def _best_grids(blocks: Array, top: int) -> Array:
    """(scale, zero) for each row of `blocks`: the least squared error that several starting ranges lead to.

    Each step rounds to the grid, then fits the grid to those codes by least squares. That also makes each block's
    errors sum to zero, so they cancel on inputs with a common mean, such as those after a ReLU.
    """
    x = blocks.astype(np.float32, copy=False)
    x = np.ascontiguousarray(x.T) if x.shape[1] <= 64 else x.T  # NumPy reduces short rows slowly
    mean = x.mean(0)
    low, high = x.min(0) - mean, x.max(0) - mean
    unit = np.where(high > low, np.maximum(high, -low), 1)
    x, low, high = (x - mean) / unit, low / unit, high / unit
    shares = (1, 0.85, 0.7, 0.55) if top < 16 and len(x) > 64 else (1, 0.96, 0.92) if top < 16 else (1, 1.004, 1.008)
    span = np.maximum(high - low, 1e-3) / top
    tried = np.array([_refined(x, span * share, -low / span, top) for share in shares])
    scale, zero, _ = np.take_along_axis(tried, tried[:, 2].argmax(0)[None, None], 0)[0]
    for _ in range(_REFINEMENTS):
        scale, zero, _ = _refined(x, scale, zero, top)
    scale = np.maximum(scale * unit, np.maximum(np.abs(mean) * 2.0**-30, 2.0**-120))
    return np.stack([scale, zero - mean / scale], 1)


def _refined(x: Array, scale: Array, zero: Array, top: int) -> tuple[Array, Array, Array]:
    """The best scale and zero for the codes that centred columns get now, and minus the squared error."""
    codes = _codes(x, scale, zero, top=top)
    zero = codes.mean(0)
    codes -= zero
    spread = np.einsum("ij,ij->j", codes, codes)
    scale = np.where(spread > 0, np.einsum("ij,ij->j", codes, x) / spread, scale)
    codes *= scale
    codes -= x
    return scale, zero, -np.einsum("ij,ij->j", codes, codes)
