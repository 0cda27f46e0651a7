"""Spending an allowance of squared error where it saves the most. The layers' squares are taken to add up."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnx2mnn.converter.optimize.bit_widths.costs import Costs
from onnx2mnn.converter.optimize.bit_widths.float_model import Layer
from onnx2mnn.transforms.backend.plan import EXACT, INT8, WeightFormat

Choices = dict[Layer, WeightFormat]

_INT8_SHARE = 0.7
"""The share of a budget's squared error that int8 kernels may take. The rest is for the other layers' weights."""
_USUAL_ERROR = 0.05
"""Without a budget, layers go to int8 until they add up to this error."""
_SENSITIVE = 0.02
"""Without a budget, a layer keeps float weights if 8 bits would alone give this error."""


def within(costs: Mapping[Layer, Costs], work: Mapping[Layer, int], allowance: float) -> Choices:
    """The int8 layers that do the most work for their error, and then the smallest weights for all others."""
    choices, left = {}, allowance
    for layer in _int8_order(costs, work):
        if left - costs[layer][INT8].square >= allowance * (1 - _INT8_SHARE):
            choices[layer], left = INT8, left - costs[layer][INT8].square
    return choices | _smallest({layer: own for layer, own in costs.items() if layer not in choices}, left)


def mostly_int8(costs: Mapping[Layer, Costs], work: Mapping[Layer, int]) -> Choices:
    """The choice without a budget: int8 for at least half of the work, and 8-bit weights where they do no harm."""
    choices, square, done = {}, 0.0, 0
    for layer in _int8_order(costs, work):
        if square + costs[layer][INT8].square <= _USUAL_ERROR**2 or 2 * done < sum(work.values()):
            choices[layer], square, done = INT8, square + costs[layer][INT8].square, done + work[layer]
    for layer, own in costs.items():
        harmless = [form for form in own if form.bits >= 8 and not form.int8 and own[form].square <= _SENSITIVE**2]
        choices.setdefault(layer, min(harmless, key=own.__getitem__))
    return choices


def predicted(costs: Mapping[Layer, Costs], choices: Choices) -> tuple[int, float]:
    """The bytes of the weights, and the squared error."""
    chosen = [own[choices[layer]] for layer, own in costs.items()]
    return sum(cost.size for cost in chosen), sum(cost.square for cost in chosen)


def _int8_order(costs: Mapping[Layer, Costs], work: Mapping[Layer, int]) -> list[Layer]:
    able = [layer for layer in costs if INT8 in costs[layer]]
    return sorted(able, key=lambda layer: costs[layer][INT8].square / max(work[layer], 1))


def _smallest(costs: Mapping[Layer, Costs], allowance: float) -> Choices:
    """From exact weights, take again and again the step that saves the most bytes for its error and still fits."""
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
