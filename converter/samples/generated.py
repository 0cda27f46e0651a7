"""Generates valid inputs for a model from a seed: plain ones first, and then probes that try to find faults."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from onnx import GraphProto, ValueInfoProto

from onnx2mnn import limits, onnx_library
from onnx2mnn.converter.accuracy.compare import is_exact
from onnx2mnn.converter.samples.given import check_shape
from onnx2mnn.converter.samples.settings import SampleSettings
from onnx2mnn.converter.samples.sizes import InputSpec, SizesByRole, choose_shapes, propose_sizes
from onnx2mnn.converter.samples.uses import InputUse, UseFinder
from onnx2mnn.errors import CannotVerifyError, UsageError, did_you_mean, printable
from onnx2mnn.onnx_graphs import read_declared_dims
from onnx2mnn.option import need
from onnx2mnn.schema.lazy import Array

_SAMPLE_RATE = 16000
_FARTHEST_CLIP = 5000  # a larger constant is a mask, or stands for no limit


PIXELS = "onnx2mnn.pixels."
"""Starts the denotation of an input that a conversion has made take pixels. The pixel format follows."""


def read_input_spec(info: ValueInfoProto) -> InputSpec:
    tensor = info.type.tensor_type
    try:
        dtype = onnx_library.numpy_type(tensor.elem_type)
    except KeyError:
        dtype = np.dtype(object)
    if dtype.kind in "Oc":
        raise CannotVerifyError(printable(f"the input '{info.name}' is not a tensor of real numbers, as MNN needs"))
    return InputSpec(info.name, dtype, read_declared_dims(info), info.type.denotation.partition(PIXELS)[2])


class ValueStyle(NamedTuple):
    """Says how one run draws values, for the inputs that may have any.

    The first style is plain, and the others are probes.
    """

    low: float = -1
    high: float = 1
    kind: Literal["even", "spread", "grid", "thresholds"] = "even"
    """Evenly drawn; of every order of magnitude; in steps of 0.5; or at the constants that the model compares with."""


STYLES = (
    ValueStyle(),
    ValueStyle(-10, 10),
    ValueStyle(-300, 300, "spread"),
    ValueStyle(-4, 4, "grid"),
    ValueStyle(-0.01, 0.01),
    ValueStyle(0, 8),
    ValueStyle(-8, 0),
    ValueStyle(-4, 4, "thresholds"),
)
PLAIN = STYLES[0]
_SIZES = r"len(s|gths?)?(_|$)"


class InputGenerator:
    """Generates inputs for a model, with the shapes, ranges and seed that the user's `settings` ask for."""

    def __init__(self, graph: GraphProto, specs: Sequence[InputSpec], settings: SampleSettings) -> None:
        self._specs, self._seed = specs, settings.seed
        self._shapes, self._ranges = settings.input_shapes or {}, settings.input_ranges or {}
        uses = UseFinder(graph)
        self._uses, self._thresholds = {spec.name: uses.find_use(spec.name) for spec in specs}, uses.find_thresholds()

    def propose(
        self, run: int, first: SizesByRole | None, style: ValueStyle = PLAIN, stream: int | None = None
    ) -> Iterator[tuple[SizesByRole, dict[str, Array]]]:
        """Yield inputs of ever other shapes for one run. `first` has the sizes that the model took in the first run.

        `stream` picks other values than the run's own.
        """
        tried = []
        for wanted in propose_sizes(run, first):
            sizes, shapes = choose_shapes(self._specs, wanted, self._shapes)
            if shapes not in tried:
                tried.append(shapes)
                rng = np.random.default_rng([self._seed, run if stream is None else stream])
                arrays = (self._generate(spec, shape, sizes, style, rng) for spec, shape in zip(self._specs, shapes))
                yield sizes, {spec.name: np.asarray(x).astype(spec.dtype) for spec, x in zip(self._specs, arrays)}

    def _generate(
        self, spec: InputSpec, shape: list[int], sizes: SizesByRole, style: ValueStyle, rng: np.random.Generator
    ) -> Array:
        if math.prod(filter(None, shape)) * 8 > limits.MAX_DATA_SET_BYTES:
            raise CannotVerifyError(printable(f"the input '{spec.name}' of shape {shape} is too large to generate"))
        use, exact, name = self._uses[spec.name], is_exact(spec.dtype), spec.name.lower()
        if spec.name not in self._ranges:
            if exact and re.search(r"position|^pos(_|$)", name) and shape:
                start = sizes.past if any("past" in other.name for other in self._specs) else 0
                return np.broadcast_to((start + np.arange(shape[-1])) % (use.rows or 2**31), shape)
            if style != PLAIN and (probe := self._generate_probe(spec, shape, sizes, style, rng)) is not None:
                return probe
        low, high = self._ranges.get(spec.name) or _choose_range(spec, use, sizes)
        if exact:
            return rng.integers(math.ceil(low), math.floor(high), shape, endpoint=True)
        return rng.uniform(low, high, shape)

    def _generate_probe(
        self, spec: InputSpec, shape: list[int], sizes: SizesByRole, style: ValueStyle, rng: np.random.Generator
    ) -> Array | None:
        """Return values that try to find a fault, or None for an input that has to keep its plain ones."""
        use, exact, name = self._uses[spec.name], is_exact(spec.dtype), spec.name.lower()
        if "mask" in name:
            return _draw_padded_mask(shape, rng)
        if (fixed := find_fixed_value(name, exact, use, sizes)) is not None:
            if fixed == _SAMPLE_RATE and style.kind == "thresholds" and _SAMPLE_RATE in self._thresholds:
                return np.full(shape, _SAMPLE_RATE // 2)
            is_length = "lengths" in use.roles or (
                re.search(_SIZES, name) and not re.search(r"seqlens|total|past", name)
            )
            if is_length and math.prod(shape) > 1:  # the longest entry of a batch is not padded
                return np.append(fixed, rng.integers(1, max(int(fixed), 2), math.prod(shape) - 1)).reshape(shape)
            return None
        low, high = _choose_range(spec, use, sizes)
        if not exact:
            takes_any_value = (low, high) == (PLAIN.low, PLAIN.high)
            return self._draw_values(shape, style, rng, _FARTHEST_CLIP) if takes_any_value else None
        if use.rows and spec.dtype.kind == "i" and "tokens" not in use.roles:
            return rng.integers(-int(high) - 1, int(high), shape, endpoint=True)
        if (low, high) != (0, 1) or spec.dtype.kind not in "iu" or use.rows:
            return None
        if use.steers:
            return rng.integers(0, 3, shape, endpoint=True) if style.kind == "grid" else None
        most = min(np.iinfo(spec.dtype).max, 2**31 - 1)
        values = np.rint(self._draw_values(shape, style, rng, math.inf)).clip(-most, most)
        return np.abs(values) if spec.dtype.kind == "u" else values

    def _draw_values(self, shape: list[int], style: ValueStyle, rng: np.random.Generator, farthest: float) -> Array:
        thresholds = [value for value in self._thresholds if abs(value) < farthest]
        values = rng.uniform(style.low, style.high, shape)
        if style.kind == "spread":
            reach = max([style.high, *(2 * abs(value) for value in self._thresholds if abs(value) < _FARTHEST_CLIP)])
            return np.asarray(np.sign(values) * np.exp(rng.uniform(math.log(0.1), math.log(reach), shape)))
        if style.kind == "thresholds" and thresholds:
            return np.asarray(rng.choice(thresholds, shape) + rng.choice([0, 0, 0, 0, -1, 1, -0.01, 0.01], shape))
        return values if style.kind == "even" else np.rint(2 * values) / 2


def _draw_padded_mask(shape: list[int], rng: np.random.Generator) -> Array:
    """Return ones and then zeros along the last axis of more than one element, as padding gives.

    No row is all zeros.
    """
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if not axes:
        return np.ones(shape)
    length, trailing = shape[axes[-1]], [1] * (len(shape) - axes[-1] - 1)
    kept = rng.integers(1, length, [*shape[: axes[-1]], 1, *trailing])
    return np.broadcast_to(np.arange(length).reshape(-1, *trailing) < kept, shape)


def _choose_range(spec: InputSpec, use: InputUse, sizes: SizesByRole) -> tuple[float, float]:
    name, exact = spec.name.lower(), is_exact(spec.dtype)
    if (fixed := find_fixed_value(name, exact, use, sizes)) is not None:
        return fixed, fixed
    if spec.dtype.kind == "b":
        return 0, 1
    if not exact:
        positive = "positive" in use.roles or re.search(r"scale|speed|temperature|sigma|(^|_)(std|var|rate)", name)
        reach = 0.1 if re.search(r"(^|_)(style|speaker|spk|voice)", name) else 1  # such a vector has a norm near 1
        return (0, use.rows - 1) if use.rows else (0.5, 1) if positive else (-reach, reach)
    bits = min(int(re.sub(r"\D", "", spec.dtype.name)), 32)  # the runtime has no wider integers
    least, most = (0, 2**bits - 1) if spec.dtype.name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    if use.rows:
        return 0, min(use.rows - 1, most)
    if "positive" in use.roles:
        return 1, min(3, most)
    if spec.dtype.itemsize == 1:
        return least, most
    return 0, 255 if re.search(r"byte|pixel|image", name) else 9 if re.search(r"input_ids|tokens", name) else 1


def find_fixed_value(name: str, exact: bool, use: InputUse, sizes: SizesByRole) -> float | None:
    """Return the value of an input that has only one sensible value."""
    if "mask" in name or "ones" in use.roles:
        return 1
    if re.fullmatch(r"sr|sampl(e|ing)_?rate", name):
        return _SAMPLE_RATE
    if name == "use_cache_branch":
        return sizes.past > 0
    if exact and not use.rows and ("lengths" in use.roles or re.search(_SIZES, name)):
        named = {"seqlens_k": sizes.total - 1, "total": sizes.total, "past": sizes.past}
        return next((size for word, size in named.items() if word in name), sizes.length)
    return None


def check_requests(settings: SampleSettings, specs: Sequence[InputSpec]) -> None:
    """Refuse shapes and ranges for generated inputs that do not fit the model."""
    shapes, ranges, names = settings.input_shapes or {}, settings.input_ranges or {}, {spec.name for spec in specs}
    for name in (shapes.keys() | ranges.keys()) - names:
        raise UsageError(printable(f"the model has no input named '{name}'{did_you_mean(name, names)}"))
    for spec in specs:
        if spec.name in shapes:
            check_shape(spec, shapes[spec.name])
        low, high = ranges.get(spec.name, (0, 0))
        need(_fits_type(spec, low, high), f"{low:g} to {high:g} is not a range of {spec.dtype} for '{spec.name}'")


def _fits_type(spec: InputSpec, low: float, high: float) -> bool:
    if not is_exact(spec.dtype):
        with np.errstate(all="ignore"):
            return bool(np.isfinite(np.array([low, high]).astype(spec.dtype).astype(np.float64)).all())
    low, high = math.ceil(low), math.floor(high)
    return -(2**63) <= low <= high < 2**63 and np.array([low, high]).astype(spec.dtype).tolist() == [low, high]
