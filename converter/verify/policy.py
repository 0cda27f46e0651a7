"""Judging: what counts as agreement, and the verdict on what was found. `docs/verifying.md` has both as tables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.compare import Tolerance, is_exact

if TYPE_CHECKING:
    from onnx2mnn.converter.verify.settings import Settings

Status = Literal["pass", "fail", "unverified"]


class Findings(NamedTuple):
    """What a verification found, as far as the verdict depends on it."""

    crashed: bool
    """The MNN side failed, crashed or hung on the file."""
    missed: bool
    """A check missed, and rounding was not proved to be the cause."""
    explained: bool
    """A check missed, and rounding was proved to be the cause."""
    incomplete: bool
    """Something could not be run or compared."""
    compared: bool
    """At least one value was compared."""


def verdict(found: Findings, strict: bool) -> Status:
    if found.crashed or found.missed or (found.explained and strict):
        return "fail"
    return "pass" if found.compared and not found.incomplete else "unverified"


class Accuracy(NamedTuple):
    """How close a right conversion comes. `rounding` is the most that one sound node adds to the error."""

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

_PROBABILITY_RATIO = 0.02


def for_width(bits: int) -> Accuracy:
    """Each bit fewer than 8 doubles the error that is allowed, as far as that of 4 bits."""
    if bits in (8, 4):
        return BITS_8 if bits == 8 else BITS_4
    if bits < 6:
        return BITS_4._replace(cause=f"{bits}-bit weights")
    factor = 2 ** (8 - bits)
    tolerance = BITS_8.tolerance._replace(rel_l2=0.1 * factor)
    return Accuracy(BITS_8.rounding * factor, tolerance, f"{bits}-bit weights", 1 - 0.1 * factor)


def loosest(*accuracies: Accuracy) -> Accuracy:
    return max(accuracies, key=lambda accuracy: accuracy.rounding, default=FULL)


def for_type(accuracy: Accuracy, dtype: np.dtype[Any]) -> Accuracy:
    """A value of a 16-bit float type is no more accurate than that type."""
    return loosest(accuracy, HALF) if dtype.itemsize <= 2 and not is_exact(dtype) else accuracy


def is_given(settings: Settings) -> bool:
    """Whether the user has replaced the default tolerance."""
    return any(given is not None for given in (settings.rtol, settings.atol, settings.rel_l2, settings.share))


def is_looser(settings: Settings, default: Tolerance) -> bool:
    """Whether a figure that the user gave asks for less than `default`. Only that turns an additional check off."""
    given = (settings.rtol, settings.atol, settings.rel_l2)
    bounds = (default.rtol, default.share, default.rtol) if default.rel_l2 is None else (default.rel_l2,) * 3
    return settings.share is not None or any((figure or 0) > bound for figure, bound in zip(given, bounds))


def tolerance_for(accuracy: Accuracy, settings: Settings, *, probabilities: bool = False) -> Tolerance:
    """The tolerance for an output, which may be the `probabilities` of a Softmax. Given figures replace the default."""
    if settings.share is not None:
        return Tolerance(0, settings.share)
    default = accuracy.tolerance
    if probabilities and accuracy is FULL:
        default = default._replace(ratio=_PROBABILITY_RATIO)
    if not is_given(settings):
        return default
    rtol = default.rtol if settings.rtol is None else settings.rtol
    given = default._replace(rtol=rtol, atol=settings.atol, rel_l2=settings.rel_l2)
    return given._replace(ratio=None, offset=None) if is_looser(settings, default) else given
