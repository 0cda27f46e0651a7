"""Says what counts as agreement, and gives the verdict. `docs/verify-reference.md` has both as tables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from onnx2mnn.converter.accuracy.compare import Tolerance
from onnx2mnn.converter.accuracy.criteria import FULL, Accuracy

if TYPE_CHECKING:
    from onnx2mnn.converter.verify.settings import Settings

Status = Literal["pass", "fail", "unverified"]


class Findings(NamedTuple):
    """Holds what a verification found, as far as the verdict depends on it."""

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


def decide_verdict(found: Findings, strict: bool) -> Status:
    if found.crashed or found.missed or (found.explained and strict):
        return "fail"
    return "pass" if found.compared and not found.incomplete else "unverified"


_PROBABILITY_RATIO = 0.02


def has_user_tolerance(settings: Settings) -> bool:
    """Tell whether the user has replaced the default tolerance."""
    return any(given is not None for given in (settings.rtol, settings.atol, settings.rel_l2, settings.share))


def is_looser(settings: Settings, default: Tolerance) -> bool:
    """Tell whether a figure that the user gave asks for less than `default`.

    Only that turns an additional check off.
    """
    given = (settings.rtol, settings.atol, settings.rel_l2)
    bounds = (default.rtol, default.share, default.rtol) if default.rel_l2 is None else (default.rel_l2,) * 3
    return settings.share is not None or any((figure or 0) > bound for figure, bound in zip(given, bounds))


def choose_tolerance(accuracy: Accuracy, settings: Settings, *, probabilities: bool = False) -> Tolerance:
    """Return the tolerance for an output, which may be the `probabilities` of a Softmax.

    Given figures replace the default.
    """
    if settings.share is not None:
        return Tolerance(0, settings.share)
    default = accuracy.tolerance
    if probabilities and accuracy is FULL:
        default = default._replace(ratio=_PROBABILITY_RATIO)
    if not has_user_tolerance(settings):
        return default
    rtol = default.rtol if settings.rtol is None else settings.rtol
    given = default._replace(rtol=rtol, atol=settings.atol, rel_l2=settings.rel_l2)
    return given._replace(ratio=None, offset=None) if is_looser(settings, default) else given
