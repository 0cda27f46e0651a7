"""Says how close a right conversion comes. The searches aim for these figures, and `verify` and `llm` apply them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.compare import Tolerance, clamp_scale, find_value_range, is_exact
from onnx2mnn.converter.accuracy.relative_error import measure_relative_error
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import Net, all_ops


class Accuracy(NamedTuple):
    """Says how close a right conversion comes to the ONNX model.

    `rounding` is the most that one sound node adds to the error.
    """

    rounding: float
    tolerance: Tolerance
    cause: str
    agreement: float | None = None
    """The least IoU of a mask, or share of equal labels, that lossy weights may give. None asks for equality."""


FULL = Accuracy(2e-5, Tolerance(offset=4e-6), "")
HALF = Accuracy(2e-3, Tolerance(1e-2, 2e-3, offset=2e-3), "16-bit floats")
FAST_MATH = HALF._replace(cause="fast math")
SIMULATED = Accuracy(4e-3, Tolerance(2e-2, 1e-2), "half-precision arithmetic")
BITS_8 = Accuracy(3e-2, Tolerance(rel_l2=0.1, offset=0.02), "8-bit weights", 0.9)
INT8_KERNELS = BITS_8._replace(cause="int8 kernels, which may round an activation to the next level")
BITS_4 = Accuracy(0.3, Tolerance(rel_l2=0.5, offset=0.02), "4-bit weights", 0.6)
CALIBRATED = BITS_4._replace(rounding=0.35, cause="weights that were rounded on samples")


def choose_accuracy_for_bits(bits: int) -> Accuracy:
    """Return the accuracy of weights that are quantized to this many bits.

    Each bit fewer than 8 doubles the error that is allowed, as far as that of 4 bits.
    """
    if bits in (8, 4):
        return BITS_8 if bits == 8 else BITS_4
    if bits < 6:
        return BITS_4._replace(cause=f"{bits}-bit weights")
    factor = 2 ** (8 - bits)
    tolerance = BITS_8.tolerance._replace(rel_l2=0.1 * factor)
    return Accuracy(BITS_8.rounding * factor, tolerance, f"{bits}-bit weights", 1 - 0.1 * factor)


def choose_loosest(*accuracies: Accuracy) -> Accuracy:
    return max(accuracies, key=lambda accuracy: accuracy.rounding, default=FULL)


def loosen_for_type(accuracy: Accuracy, dtype: np.dtype[Any]) -> Accuracy:
    """Loosen an accuracy to what a tensor of this type can have.

    A value of a 16-bit float type is no more accurate than that type.
    """
    return choose_loosest(accuracy, HALF) if dtype.itemsize <= 2 and not is_exact(dtype) else accuracy


LOGITS_ERROR = 0.01
"""The relative error of a language model that is not quantised. Embeddings in 16 bits alone give up to 0.003."""
LOGITS_ERROR_IN_HALVES = 0.05
"""The same, if the ONNX model computes in 16-bit floats. ONNX Runtime's own logits are then off by 0.01 or more."""
LOGITS_DIVERGENCE = 1.0
"""The KL divergence of a quantised language model, in nats. Beyond it, it no longer writes what the original would."""
VECTOR_ERROR, VECTOR_ERROR_QUANTISED = 0.01, 0.5
"""The relative L2 error of an embedding model's vector. The second is a cosine of about 0.88."""

_DEEP_LAYERS, _DEEP_ERROR = 16, 0.03


class Criterion(NamedTuple):
    """Says when an output holds in half precision: each value is in tolerance, or the whole is within `max_error`."""

    max_error: float | None = None

    @staticmethod
    def for_net(net: Net) -> Criterion:
        """Choose the criterion for a file. Only a deep model is judged as a whole.

        Every layer adds its rounding, and an output of many values then has a few beyond any tolerance for single
        values. To mend those would pin much of the model, and other inputs would still have some.
        """
        layers = sum(op.type.startswith(("Convolution", "Deconvolution", "MatMul")) for op in all_ops(net))
        return Criterion(_DEEP_ERROR if layers > _DEEP_LAYERS else None)

    def measure_excess(self, got: Array, want: Array) -> float:
        """Return the difference as a multiple of what is allowed. Integers, infinities and NaN must be equal."""
        if got.shape != want.shape:
            return math.inf
        if is_exact(want.dtype):
            return 0.0 if np.array_equal(got, want) else 2 + 100 * float(np.mean(got != want))
        finite = np.isfinite(want)
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
            return math.inf
        level, tolerance, values = find_value_range(want), SIMULATED.tolerance, want[finite].astype(np.float64)
        allowed = tolerance.share * clamp_scale(level.peak) + tolerance.rtol * np.abs(values)
        ratios, ordinary = np.abs(got[finite] - values) / allowed, np.abs(values) < level.mask
        worst = float(ratios.max(initial=0))
        if not (self.max_error and ordinary.any() and values[ordinary].std()):
            return worst
        worst_mask = float(ratios[~ordinary].max(initial=0))
        return min(worst, max(measure_relative_error(got, want) / self.max_error, worst_mask))
