"""Rounds weights with error feedback, by the GPTQ method (Frantar and others, 2022).

The weights of one input are rounded at a time. What that changes in the layer's outputs on the samples is made up for,
as far as it can be, by the weights that are not rounded yet.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnx2mnn.schema.lazy import Array, Held, Lazy
from onnx2mnn.schema.quantized import Quantized

_DAMPING = 0.05
"""The share of the inputs' mean power that is added to each. It keeps the weights from fitting the samples alone."""
_BATCH, _BLOCK = 64, 192


class Gptq(NamedTuple):
    """A GPTQ quantizer: the `order` in which a layer's inputs are rounded, and how each error spreads to later ones."""

    order: Array
    spread: Array

    @staticmethod
    def from_hessian(moments: Array) -> Gptq:
        """Factor a Hessian, the sum over the samples of each product of two inputs. The strongest inputs go first."""
        power = np.diag(moments).astype(np.float64)
        order = np.argsort(-power, kind="stable")
        matrix = moments.take(order[::-1], 0).take(order[::-1], 1)
        matrix[np.diag_indices_from(matrix)] += _DAMPING * power.mean() or 1
        upper = _factor(matrix)  # backwards and times its transpose, it is the moments in `order`
        upper /= np.diag(upper)[:, None].copy()
        return Gptq(order, np.ascontiguousarray(upper[::-1, ::-1], np.float32))

    def requantize(self, weight: Array, nearest: Quantized, store: Callable[[Array], Lazy] = Held) -> Quantized:
        """Choose better codes for a matrix, on the grids of its `nearest` ones. `store` keeps each array."""
        scale, zero = nearest.scale.read(), nearest.zero.read()
        codes = np.ascontiguousarray(self.quantize(weight, scale, zero, (1 << nearest.bits) - 1))
        return nearest.with_fields(store(codes), store(scale), store(zero))

    def quantize(self, weight: Array, scale: Array, zero: Array, top: int | Array) -> Array:
        """Return codes from 0 to `top` for a matrix with a row per output, given each block's scale and zero point."""
        block = weight.shape[1] // scale.shape[1]
        exact, scale, zero = (np.ascontiguousarray(x.T) for x in (weight[:, self.order], scale, zero))
        errors, codes = np.empty_like(exact), np.empty(exact.shape, np.uint8)
        for start in range(0, len(exact), _BATCH):
            stop = start + _BATCH
            wanted = exact[start:stop] + self.spread[start:stop, :start] @ errors[:start]
            for at, source in enumerate(self.order[start:stop].tolist(), start):
                step, origin = scale[source // block], zero[source // block]
                row = wanted[at - start] + self.spread[at, start:at] @ errors[start:at]
                codes[source] = code = np.minimum(np.maximum(np.rint(row / step + origin), 0), top)
                errors[at] = exact[at] - (code - origin) * step
        return codes.T


def _factor(matrix: Array) -> Array:
    """Overwrite a matrix with its upper Cholesky factor, a block at a time. NumPy's own would compute in doubles."""
    for start in range(0, len(matrix), _BLOCK):
        stop = start + _BLOCK
        rows = matrix[start:stop, start:] - matrix[:start, start:stop].T @ matrix[:start, start:]
        corner = np.linalg.cholesky(rows[:, :_BLOCK].astype(np.float64))
        matrix[start:stop, :start], matrix[start:stop, start:stop] = 0, corner.T
        matrix[start:stop, stop:] = np.linalg.inv(corner).astype(matrix.dtype) @ rows[:, _BLOCK:]
    return matrix
