"""The options of a verification, and their checks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.settings import need, shapes_from
from onnx2mnn.errors import UsageError, did_you_mean

Inputs: TypeAlias = StrPath | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_CHOICES = {
    "onnx_engine": (None, "reference", "onnxruntime"),
    "mnn_engine": (None, "reference", "mnn"),
    "precision": ("fp32", "fp16"),
    "all_nodes": (False, True),
}
_LONGEST_WAIT = 1e6  # seconds; timers overflow not far above


class VerifyOptions(TypedDict, total=False):
    """The keywords of `verify`. `docs/verifying.md` describes each."""

    inputs: Inputs | None
    input_shapes: Mapping[str, Sequence[int]] | None
    input_ranges: Mapping[str, tuple[float, float]] | None
    seed: int
    runs: int | None
    rtol: float | None
    atol: float | None
    rel_l2: float | None
    onnx_engine: Literal["reference", "onnxruntime"] | None
    mnn_engine: Literal["reference", "mnn"] | None
    precision: Literal["fp32", "fp16"]
    timeout: float
    all_nodes: bool
    save_inputs: StrPath | None
    reduce: StrPath | None


class Settings(NamedTuple):
    inputs: Inputs | None = None
    input_shapes: Mapping[str, Sequence[int]] | None = None
    input_ranges: Mapping[str, tuple[float, float]] | None = None
    seed: int = 0
    runs: int | None = None
    rtol: float | None = None
    atol: float | None = None
    rel_l2: float | None = None
    onnx_engine: Literal["reference", "onnxruntime"] | None = None
    mnn_engine: Literal["reference", "mnn"] | None = None
    precision: Literal["fp32", "fp16"] = "fp32"
    timeout: float = 300
    all_nodes: bool = False
    save_inputs: StrPath | None = None
    reduce: StrPath | None = None
    share: float | None = None
    """Not an option of `verify`: MNNConvert's test, of the largest difference as a share of the largest value."""


def settings_from(given: Mapping[str, Any]) -> Settings:
    known = VerifyOptions.__optional_keys__
    for name in given:
        need(name in known, f"there is no option '{name}'{did_you_mean(name, known)}")
    s = Settings(**given)
    for name, choices in _CHOICES.items():
        need(getattr(s, name) in choices, f"{name} must be one of {[c for c in choices if c is not None]}")
    for name in ("rtol", "atol", "rel_l2"):
        if getattr(s, name) is not None:
            changed: dict[str, Any] = {name: _number(getattr(s, name))}
            need(changed[name] >= 0, f"{name} must be a number, 0 or more")
            s = s._replace(**changed)
    for name in ("save_inputs", "reduce"):
        if getattr(s, name) is not None:
            as_path(getattr(s, name), name)
    need(type(s.seed) is int and 0 <= s.seed < 2**31, "seed must be an integer from 0 to 2147483647")
    need(s.runs is None or (type(s.runs) is int and s.runs > 0), "runs must be a positive integer")
    need(_number(s.timeout) > 0, "timeout must be a positive number of seconds")
    need(
        s.rel_l2 is None or (s.rtol is None and s.atol is None), "rel_l2 replaces rtol and atol; give one or the other"
    )
    need(s.precision == "fp32" or s.mnn_engine != "mnn", "fp16 is simulated by the bundled executor, not by MNN")
    generating = s.input_shapes or s.input_ranges or s.runs
    need(s.inputs is None or not generating, "shapes, ranges and runs are for generated inputs, not for given ones")
    timeout = min(float(s.timeout), _LONGEST_WAIT)
    return s._replace(input_shapes=shapes_from(s.input_shapes), input_ranges=_ranges(s.input_ranges), timeout=timeout)


def _ranges(ranges: Any) -> dict[str, tuple[float, float]]:
    try:
        checked = {str(name): (float(low), float(high)) for name, (low, high) in dict(ranges or {}).items()}
    except (TypeError, ValueError, OverflowError):
        raise UsageError("input_ranges must map input names to pairs of numbers") from None
    for name, (low, high) in checked.items():
        need(math.isfinite(high - low) and low <= high, f"{low:g} to {high:g} is not a range for input '{name}'")
    return checked


def _number(value: Any) -> float:
    """A plain float, or NaN for anything that is not a finite number."""
    with suppress(OverflowError):
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
    return math.nan
