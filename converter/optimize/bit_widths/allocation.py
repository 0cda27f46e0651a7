"""Spends an allowance of squared error where it saves the most bytes. The layers' squares are taken to add up."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnx2mnn.converter.optimize.bit_widths.costs import Costs, LayerFormats
from onnx2mnn.converter.optimize.bit_widths.float_model import WeightLayer
from onnx2mnn.transforms.backend.plan import EXACT, INT8

_INT8_SHARE = 0.7
"""The share of a budget's squared error that int8 kernels may take. The rest is for the other layers' weights."""


def allocate_within(
    costs: Mapping[WeightLayer, Costs], work: Mapping[WeightLayer, int], allowance: float
) -> LayerFormats:
    """Choose int8 for the layers that save the most time for their error, and the smallest weights for the rest."""
    choices, left = {}, allowance
    for layer in _rank_for_int8(costs, work):
        if left - costs[layer][INT8].square >= allowance * (1 - _INT8_SHARE):
            choices[layer], left = INT8, left - costs[layer][INT8].square
    return choices | _shrink_greedily({layer: own for layer, own in costs.items() if layer not in choices}, left)


def predict_totals(costs: Mapping[WeightLayer, Costs], choices: LayerFormats) -> tuple[int, float]:
    """Return the bytes of the weights in the chosen formats, and their squared error."""
    chosen = [own[choices[layer]] for layer, own in costs.items()]
    return sum(cost.size for cost in chosen), sum(cost.square for cost in chosen)


def _rank_for_int8(costs: Mapping[WeightLayer, Costs], work: Mapping[WeightLayer, int]) -> list[WeightLayer]:
    savings = {layer: work[layer] * (layer.int8_saving or 0) for layer in costs if INT8 in costs[layer]}
    faster = [layer for layer, saving in savings.items() if saving > 0]
    return sorted(faster, key=lambda layer: costs[layer][INT8].square / savings[layer])


def _shrink_greedily(costs: Mapping[WeightLayer, Costs], allowance: float) -> LayerFormats:
    """Start from exact weights, and keep taking the step that saves the most bytes for its error and still fits."""
    layers, choices = list(costs), dict.fromkeys(costs, EXACT)
    options = [(n, form) for n, layer in enumerate(layers) for form in costs[layer] if not form.int8]
    owners = np.array([n for n, _ in options], int)
    sizes, squares = np.array([costs[layers[n]][form] for n, form in options], float).reshape(-1, 2).T
    now = np.array([costs[layer][EXACT] for layer in layers], float).reshape(-1, 2)
    while options:
        saved, added = now[owners, 0] - sizes, squares - now[owners, 1]
        gains = np.where(added <= allowance - now[:, 1].sum(), saved / np.maximum(added, 1e-30), 0)
        if gains[best := int(gains.argmax())] <= 0:
            break
        n, form = options[best]
        choices[layers[n]], now[n] = form, (sizes[best], squares[best])
    return choices
