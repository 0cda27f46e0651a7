"""Finds what each format of a layer costs: its bytes, and the squared error that it adds to the outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx2mnn.converter.optimize.bit_widths.float_model import FloatModel
from onnx2mnn.converter.optimize.bit_widths.formats import list_integer_formats
from onnx2mnn.converter.optimize.bit_widths.samples import StoredSample, measure_error
from onnx2mnn.converter.optimize.bit_widths.statistics import DraftQuantizer
from onnx2mnn.transforms.backend.plan import EXACT, HALF, INT8, WeightFormat

_LEAST_SQUARE, _MOST_SQUARE = 1e-9, 1e6
"""A rounding that no tuning sample shows is still not free, and one that breaks the model still has a figure."""


class Cost(NamedTuple):
    size: int
    square: float


Costs = dict[WeightFormat, Cost]


def measure_costs(draft: DraftQuantizer, model: FloatModel, samples: Sequence[StoredSample], budget: float) -> Costs:
    """Return the size and the squared error of each format that a layer can have.

    The model is run with this layer in one format, and the others follow by the layer's own errors. That holds while
    errors are small, so a layer that alone breaks the budget is measured again with more bits.
    """
    quantizer, layer = draft.quantizer, draft.quantizer.layer

    def measured(form: WeightFormat) -> float:
        substitute = quantizer.quantize(form)
        assert substitute
        error = measure_error(model.make_executor_with(layer, substitute), samples).error
        return min(max(error**2, _LEAST_SQUARE), _MOST_SQUARE)

    forms = list_integer_formats(layer) + [HALF] * (layer.exact_bits > 16 and layer.fits_half)
    own = dict(zip(forms, quantizer.estimate_errors(forms, draft.inputs)))
    reference = next(form for form in forms if form.bits >= 5)
    if (square := measured(reference)) > budget**2 and reference.bits < 8:
        square = measured(reference := WeightFormat(8))
    factor = square / (own[reference] or max(own.values()) or 1)
    costs = {form: Cost(quantizer.size(form), factor * own[form]) for form in forms}
    if quantizer.grids:
        costs[INT8] = Cost(quantizer.size(INT8), measured(INT8))
    return costs | {EXACT: Cost(quantizer.size(EXACT), 0)}
