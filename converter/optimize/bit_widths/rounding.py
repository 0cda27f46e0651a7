"""Quantizes one layer to a format, and estimates what that does to the layer's own results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.optimize.bit_widths.float_model import WeightLayer
from onnx2mnn.converter.optimize.bit_widths.formats import count_bytes, count_weights_per_scale
from onnx2mnn.converter.optimize.observers import measure_bias_shift
from onnx2mnn.schema.lazy import Array, Held
from onnx2mnn.schema.quantized import Quantized
from onnx2mnn.transforms.backend.plan import Substitute, WeightFormat
from onnx2mnn.transforms.ir.ops import Grid
from onnx2mnn.transforms.quantization.fitting import fit_codes
from onnx2mnn.transforms.quantization.gptq import Gptq

_TRIED_WEIGHTS, _FEWEST_ROWS = 1 << 15, 16
"""Formats are compared on this many of a layer's weights, or on this many rows if that is more."""
_TRIED_WIDTHS = 2, 3, 5, 8, 16


class LayerQuantizer(NamedTuple):
    """Quantizes one layer, with the statistics that calibration has gathered for it."""

    layer: WeightLayer
    half_scales: bool
    mean: Array | None = None
    """The mean input of a convolution's filters, for each group."""
    gptq: Callable[[], Gptq | None] = lambda: None
    grids: tuple[Grid, Grid] | None = None

    def size(self, form: WeightFormat) -> int:
        return count_bytes(self.layer, form, self.half_scales and not form.int8)

    def quantize(self, form: WeightFormat) -> Substitute | None:
        values, shape = self.layer.values, self.layer.shape
        if not form.code_bits:
            return None if form.bits == 32 else Substitute(Held(values.reshape(shape)).astype("f2").astype("f4"))
        nearest, gptq = self._round_to_nearest(values, form), self.gptq()
        fields = nearest.codes, nearest.scale, nearest.zero
        stored = gptq.requantize(values, nearest) if gptq else nearest.with_fields(*(Held(x.read()) for x in fields))
        shift = None if self.mean is None else measure_bias_shift(values - stored.read(), self.mean)
        return Substitute(stored.reshape(shape), shift, self.grids if form.int8 else None)

    def _round_to_nearest(self, rows: Array, form: WeightFormat) -> Quantized:
        length = count_weights_per_scale(self.layer, form)
        return fit_codes(Held(rows), form.bits, length, self.half_scales and not form.int8, form.symmetric)

    def estimate_errors(self, forms: Sequence[WeightFormat], inputs: Array | None) -> Array:
        """Return each format's squared error in the layer's results, on inputs of [positions, groups, filter size].

        It is the mean of some filters' relative errors, and only the ratios between the formats mean much. Each bit
        divides it by about four, so that widths between those that are tried are interpolated.
        """
        tried = [form for form in forms if form.bits in _TRIED_WIDTHS or self.layer.values.size <= _TRIED_WEIGHTS]
        found = dict(zip(tried, self._measure_errors(tried, inputs)))
        for form in (form for form in forms if form not in found):
            alike = sorted((x.bits, found[x]) for x in tried if x._replace(bits=form.bits) == form)
            widths, errors = np.array(alike).T
            found[form] = np.exp(np.interp(form.bits, widths, np.log(np.maximum(errors, 1e-300))))
        return np.array([found[form] for form in forms])

    def _measure_errors(self, forms: Sequence[WeightFormat], inputs: Array | None) -> Array:
        chosen = self._choose_typical_rows()
        errors = self.sample_errors(forms)
        if inputs is not None and self.mean is not None and len(inputs):
            centred = inputs - self.mean
            centred /= max(float(np.abs(centred).max()), 1e-30)
            if len(self.mean) == 1:
                errors = errors @ centred[:, 0].T
            else:
                groups = chosen * len(self.mean) // len(self.layer.values)
                errors = errors * np.sqrt(np.square(centred).mean(0))[groups]
        return np.asarray(np.square(errors, dtype=np.float64).mean((1, 2)))

    def sample_errors(self, forms: Sequence[WeightFormat]) -> Array:
        """Return the errors of some typical rows over their norms, as [formats, rows, filter size]."""
        rows = self.layer.values[self._choose_typical_rows()]
        norms = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
        return np.asarray((self._round_rows(rows, forms) - rows) / norms)

    def _choose_typical_rows(self) -> Array:
        """Choose some rows of the weight, each with a chance in proportion to its norm."""
        values = self.layer.values
        count = min(max(_FEWEST_ROWS, _TRIED_WEIGHTS // values.shape[1]), len(values))
        weights = np.cumsum(np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64)))
        return np.asarray(np.searchsorted(weights, (np.arange(count) + 0.5) / count * weights[-1]))

    def _round_rows(self, rows: Array, forms: Sequence[WeightFormat]) -> Array:
        """Round `rows` to each format, and return them as [formats, rows, filter size].

        GPTQ takes all the formats in one sweep.
        """
        coded = [self._round_to_nearest(rows, form) for form in forms if form.code_bits]
        results = iter(self._round_with_gptq(rows, coded, gptq) if (gptq := self.gptq()) else coded)
        return np.stack(
            [np.asarray(next(results)) if form.code_bits else rows.astype("f2").astype("f4") for form in forms]
        )

    @staticmethod
    def _round_with_gptq(rows: Array, coded: Sequence[Quantized], gptq: Gptq) -> Array:
        length = math.gcd(*(nearest.tile[1] for nearest in coded))
        tiled = [nearest.tiled([1, length]) for nearest in coded]
        scale, zero = (np.concatenate(parts) for parts in zip(*((x.scale.read(), x.zero.read()) for x in tiled)))
        tops = np.repeat([np.float32((1 << nearest.bits) - 1) for nearest in coded], len(rows))
        codes = gptq.quantize(np.tile(rows, (len(coded), 1)), scale, zero, tops).reshape(len(tops), -1, length)
        return np.asarray((codes - zero[:, :, None]) * scale[:, :, None]).reshape(len(coded), *rows.shape)
