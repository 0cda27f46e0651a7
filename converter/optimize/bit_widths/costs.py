"""Finds what each format of a layer costs: its bytes, and the squared error that it adds to the outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.optimize.bit_widths.float_model import WeightLayer
from onnx2mnn.converter.optimize.bit_widths.formats import list_integer_formats
from onnx2mnn.converter.optimize.bit_widths.rounding import LayerQuantizer
from onnx2mnn.converter.optimize.bit_widths.sensitivity import REFERENCE, LayerSensitivity
from onnx2mnn.transforms.backend.plan import EXACT, HALF, INT8, WeightFormat

_LEAST_SQUARE, _MOST_SQUARE = 1e-12, 1e6
"""A rounding that no sample shows is still not free, and one that breaks the model still has a figure."""
_SURPRISE, _NOTICEABLE = 4, 0.25
"""An estimate is wrong if the squared error is this many times as large, and larger by this share of the budget's."""


class Cost(NamedTuple):
    size: int
    square: float


Costs = dict[WeightFormat, Cost]
LayerFormats = dict[WeightLayer, WeightFormat]
MeasureSquare = Callable[[LayerFormats], float]
"""Runs the model with only these layers rounded, and returns its squared error."""


def estimate_costs(quantizer: LayerQuantizer, sensitivity: LayerSensitivity, measure: MeasureSquare) -> Costs:
    """Return the size and the squared error of each format that a layer can have.

    The probes give the error of one format, and the others follow by the layer's own errors. A layer that no probe
    reaches, such as one before an ArgMax, is measured by a whole run.
    """
    layer = quantizer.layer
    forms = list_integer_formats(layer) + [HALF] * (layer.exact_bits > 16 and layer.fits_half)
    inputs = np.concatenate(sensitivity.inputs) if sensitivity.inputs else None
    estimated = forms if REFERENCE in forms else [*forms, REFERENCE]
    own = dict(zip(estimated, quantizer.estimate_errors(estimated, inputs)))
    reference, square = REFERENCE, sensitivity.weights
    is_probed = 0 < square + sensitivity.activations < math.inf
    if not is_probed:
        square = measure({layer: (reference := next(form for form in forms if form.bits >= 5))})
    factor = _clamp(square) / (own[reference] or max(own.values()) or 1)
    costs = {form: Cost(quantizer.size(form), factor * own[form]) for form in forms}
    if quantizer.grids:
        estimate = sensitivity.activations + costs[WeightFormat(8, symmetric=True)].square
        costs[INT8] = Cost(quantizer.size(INT8), _clamp(estimate if is_probed else measure({layer: INT8})))
    return costs | {EXACT: Cost(quantizer.size(EXACT), 0)}


def correct_costs(
    costs: Mapping[WeightLayer, Costs], choices: LayerFormats, measure: MeasureSquare, budget: float
) -> bool:
    """Find by bisection the layers whose error is far above its estimate, and raise their costs. Say if there are any.

    A gradient cannot show a jump, such as that of a rounded size, or an error that is too large to be linear.
    """
    chosen = {layer: form for layer, form in choices.items() if form != EXACT}
    estimate = sum(costs[layer][form].square for layer, form in chosen.items())
    if not chosen or not is_surprising(square := _clamp(measure(chosen)), estimate, budget):
        return False
    if len(items := list(chosen.items())) > 1:
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        return any([correct_costs(costs, dict(half), measure, budget) for half in halves])  # noqa: C419
    ((layer, tried),) = items
    own = costs[layer]
    for form, cost in own.items():
        if form.int8 == tried.int8:  # the chance of a jump falls only with the error itself, and not with its square
            ratio = cost.square / max(estimate, 1e-30)
            own[form] = cost._replace(square=max(cost.square, min(square, 1) * max(ratio, math.sqrt(ratio))))
    return True


def is_surprising(square: float, estimate: float, budget: float) -> bool:
    return square > _SURPRISE * estimate + _NOTICEABLE * budget**2


def _clamp(square: float) -> float:
    return min(max(square, _LEAST_SQUARE), _MOST_SQUARE)
