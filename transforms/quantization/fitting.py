"""Fits scales, zero points and integer codes to float weights. Nothing is read until the codes are."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from onnx2mnn.schema.lazy import Array, Lazy, Mapped, Sliced, cut
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.quantization.gptq import Gptq

_CACHED_ELEMENTS = 1 << 16
_REFINEMENTS = 3
_LIKENESS = 0.7
"""The correlation of two neighbouring positions that is reckoned with."""
_MEAN_POWER = 4
"""The square of an input's mean that is reckoned with, as a multiple of its variance."""
_recent: WeakKeyDictionary[Lazy, Array] = WeakKeyDictionary()


class _RowStatistics(Lazy):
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


def find_row_powers(weight: Lazy) -> Lazy:
    """Find the least power of two above the magnitudes of each row, shaped to broadcast."""

    def measure(rows: Array) -> Array:
        return np.asarray(np.ldexp(1.0, np.minimum(np.frexp(np.abs(rows.reshape(len(rows), -1)).max(1))[1], 127)))

    return _RowStatistics("powers", measure, weight, (1,) * (len(weight.shape) - 1))


class _AsymmetricCodes(Quantized):
    def is_centred(self) -> bool:
        """Return False without the work of fitting, since the zero points need not be in the middle."""
        return False


class _SymmetricCodes(Quantized):
    def is_centred(self) -> bool:
        return True


def fit_codes(
    weight: Lazy,
    bits: int,
    block: int,
    half_scales: bool = False,
    symmetric: bool = False,
    window: tuple[int, int] = (1, 1),
    narrow_range: bool = False,
) -> Quantized:
    """Quantise a finite `weight` as a matrix, with a scale and a zero point for each `block` entries of a row.

    If it is `symmetric`, the middle code stands for 0, and so the zeros need not be stored. `window` is the
    height and width of a convolution's kernel, whose weights lie side by side.
    A `narrow_range` leaves out the least code.
    """
    rows, top = weight.shape[0], (1 << bits) - 1 - narrow_range
    blocks = weight.reshape([rows, weight.size // rows // block, block])

    def measure(x: Array) -> Array:
        grids = (_fit_symmetric_grids if symmetric else _fit_grids)(x.reshape(-1, block), top)
        return np.tile(_round_grids_to_half(grids, (top + 1) // 2), 2) if half_scales else grids

    grids = _RowStatistics(("grids", top, half_scales, symmetric), measure, blocks, (blocks.shape[1], 4))
    scale, zero, *rounding = list[Lazy](Sliced(grids, 2, at, at + 1) for at in range(4))
    if window == (1, 1):
        codes = Mapped(("codes", top), partial(_round_to_codes, top=top), [blocks, *rounding], np.uint8)
    else:
        diffusing = partial(_round_windows_by_gptq, top=top, window=window)
        codes = Mapped(("codes", top, window), diffusing, [blocks, scale, zero], np.uint8)
    if narrow_range:
        codes, zero = (Mapped("next", partial(np.add, 1), [field], field.dtype) for field in (codes, zero))
    result = (_SymmetricCodes if symmetric else _AsymmetricCodes)(codes, scale, zero, bits, 0)
    result.half_scales = half_scales
    return result.in_rows()


def _round_grids_to_half(grids: Array, middle: int) -> Array:
    """Return the nearest grids whose scale, and whose value at the `middle` code, float16 holds."""
    centre = ((middle - grids[:, 1]) * grids[:, 0]).astype(np.float16).astype(np.float32)
    scale = np.maximum(grids[:, 0], np.maximum(np.abs(centre) * 2.0**-11, 2.0**-24)).astype(np.float16)
    return np.stack([scale, middle - centre / scale], 1)


def _round_to_codes(x: Array, scale: Array, zero: Array, top: int) -> Array:
    codes: Array = x / scale
    codes += zero
    return np.asarray(np.clip(np.rint(codes, out=codes), 0, top, out=codes))


def _round_windows_by_gptq(x: Array, *grid: Array, top: int, window: tuple[int, int]) -> Array:
    """Round kernels by GPTQ, with a Hessian that assumes neighbouring positions of an image to be much alike.

    A weight's error is then made up for by the weights next to it.
    """
    down, across = (_LIKENESS ** np.abs(np.subtract.outer(range(size), range(size))) for size in window)
    kernels = x.astype(np.float32, copy=False).reshape(-1, window[0] * window[1])
    scale, zero = (np.broadcast_to(field, x.shape)[..., :: kernels.shape[1]].reshape(-1, 1) for field in grid)
    return Gptq.from_hessian(np.kron(down, across)).quantize(kernels, scale, zero, top).reshape(x.shape)


def _fit_symmetric_grids(blocks: Array, top: int) -> Array:
    """Fit a scale to each row of `blocks`, with the zero point in the middle, as the best of several ranges."""
    x, middle = blocks.astype(np.float32, copy=False), (top + 1) // 2
    x = np.ascontiguousarray(x.T) if x.shape[1] <= 64 else x.T
    span = np.maximum(np.maximum(x.max(0) / (middle - 0.75), -x.min(0) / (middle + 0.25)), 2.0**-120)
    x, shares = x / span, np.geomspace(1, min(0.2 * top**0.4, 0.95), 8 if top < 32 else 3, dtype=np.float32)
    zero = np.array(middle, np.float32)
    errors = [np.square((_round_to_codes(x, share, zero, top=top) - middle) * share - x).sum(0) for share in shares]
    return np.stack([span * shares[np.argmin(errors, 0)], np.full_like(span, middle)] * 2, 1)


def _fit_grids(blocks: Array, top: int) -> Array:
    """Fit a scale and a zero point to each row of `blocks`, for the least squared error from several starting ranges.

    Each step rounds to the grid, then fits the grid to those codes by least squares. That also makes each block's
    errors sum to zero, so they cancel on inputs with a common mean, such as those after a ReLU. It holds only for
    those very codes, so two more columns have the grid that they were rounded to.
    """
    x = blocks.astype(np.float32, copy=False)
    x = weights = np.ascontiguousarray(x.T) if x.shape[1] <= 64 else x.T  # NumPy reduces short rows slowly
    mean = x.mean(0)
    low, high = x.min(0) - mean, x.max(0) - mean
    unit = np.where(high > low, np.maximum(high, -low), 1)
    x, low, high = (x - mean) / unit, low / unit, high / unit
    shares = (1, 0.85, 0.7, 0.55) if top < 16 and len(x) > 64 else (1, 0.96, 0.92) if top < 16 else (1, 1.004, 1.008)
    span = np.maximum(high - low, 1e-3) / top
    tried = np.array([_refine_grid(x, span * share, -low / span, top) for share in shares])
    scale, zero, _ = np.take_along_axis(tried, tried[:, 2].argmax(0)[None, None], 0)[0]
    for _ in range(_REFINEMENTS):
        rounding = scale, zero
        scale, zero, gain = _refine_grid(x, scale, zero, top)
    fields = []
    for step, origin in (scale, zero), rounding:
        step = np.maximum(step * unit, np.maximum(np.abs(mean) * 2.0**-30, 2.0**-120))
        fields += [step, origin - mean / step]
    return _refit_sparse_blocks(weights, np.stack(fields, 1), -gain / scale**2, top)


def _refit_sparse_blocks(x: Array, grids: Array, squares: Array, top: int) -> Array:
    """Refit the grids of the columns of `x` that have many zeros, where a grid that holds 0 exactly is better.

    `squares` are the squared errors of the given grids, in steps.

    Weights that are all but 0 get one and the same error, and the fit makes the others' sum to the opposite. That does
    not cancel where the former are the weights of dead inputs, so a block with many of them tries other grids.
    """
    scale, zero = grids[:, 0], grids[:, 1]
    tiny = np.abs(x) < scale / 64
    drifts = tiny.sum(0) * (zero - np.rint(zero))
    (at,) = np.nonzero(2 * _MEAN_POWER * drifts**2 > squares)
    x, least = x[:, at], (squares[at] + 2 * _MEAN_POWER * drifts[at] ** 2) * scale[at] ** 2
    steps, low = scale[at], -zero[at] * scale[at]
    for share in 1 + np.linspace(-1, 2, 12, dtype=np.float32) / max(2 * top, 32) if at.size else ():
        step = steps * share
        origin = np.rint(top / 2 - (low + steps * top / 2) / step)
        errors = (_round_to_codes(x, step, origin, top=top) - origin) * step - x
        loss = np.einsum("ij,ij->j", errors, errors) + _MEAN_POWER * errors.sum(0) ** 2
        better = loss < least
        grids[at[better]], least = np.stack([step, origin] * 2, 1)[better], np.minimum(loss, least)
    return grids


def _refine_grid(x: Array, scale: Array, zero: Array, top: int) -> tuple[Array, Array, Array]:
    """Return the least-squares scale and zero point for the present codes of centred columns, and minus the error.

    That error is the sum of squares.
    """
    codes = _round_to_codes(x, scale, zero, top=top)
    zero = codes.mean(0)
    codes -= zero
    spread = np.einsum("ij,ij->j", codes, codes)
    scale = np.where(spread > 0, np.einsum("ij,ij->j", codes, x) / spread, scale)
    codes *= scale
    codes -= x
    return scale, zero, -np.einsum("ij,ij->j", codes, codes)
