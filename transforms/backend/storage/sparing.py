"""Stores the smallest kernels more finely than the others, where that adds next to nothing to the file.

A layer's share of the error has little to do with its size. So a first layer or a depthwise one, with a thousandth of
the weights, may cause most of the error.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.plan import HALF, WeightFormat
from onnx2mnn.transforms.backend.storage.substitution import FloatWeight, list_weights
from onnx2mnn.transforms.backend.storage.weights import LANES, choose_block

_BLOCK_WEIGHTS, _READ_FILTERS = 128, 32


def spare_smallest_kernels(context: Compilation) -> None:
    """Spend the plan's spare bytes on the finer formats that cost least for the error that they remove."""
    plan = context.plan
    if not (plan.spared_share and plan.weights.code_bits):
        return
    weights = list_weights(context)
    left = plan.spared_share * sum(_count_bits(weight, plan.weights) for weight in weights)
    uses, spared = Counter(weight.node for weight in weights for _ in weight.uses), dict[str, WeightFormat]()
    offers = [
        ((_count_bits(weight, form) - _count_bits(weight, plan.weights)) / gain, weight, form)
        for weight in weights
        if weight.conv and uses[weight.node] == 1  # a shared weight would be stored twice
        for form, gain in _list_finer_formats(weight, plan.weights)
    ]
    for _, weight, form in sorted(offers, key=lambda offer: offer[0]):
        old = spared.get(weight.node, plan.weights)
        if form.bits >= old.bits and (added := _count_bits(weight, form) - _count_bits(weight, old)) <= left:
            spared[weight.node], left = form, left - added
    context.plan = plan._replace(weights_by_node=spared)


def _list_finer_formats(weight: FloatWeight, form: WeightFormat) -> Iterator[tuple[WeightFormat, float]]:
    """Yield each format that a kernel could have instead, with the share of its squared error that this removes."""
    yield HALF if form.bits == 8 else WeightFormat(8), 1
    _, channels, *window = weight.data.shape
    block = max(2 ** round(math.log2(_BLOCK_WEIGHTS / math.prod(window))), LANES)
    takes_blocks = weight.conv and not weight.conv.transposed and weight.limits.takes_blocks
    if takes_blocks and not form.block and channels > block and channels % block == 0:
        filters = weight.data.part(0, 0, min(_READ_FILTERS, weight.data.shape[0])).astype(np.float64)
        with np.errstate(all="ignore"):  # a step of the grid is in proportion to the range that it spans
            whole, parts = (np.ptp(filters.reshape(-1, n * math.prod(window)), axis=1) for n in (channels, block))
            gain = 1 - np.square(parts).mean() / np.square(whole).mean()
        if gain > 0:
            yield form._replace(block=block), float(gain)


def _count_bits(weight: FloatWeight, form: WeightFormat) -> int:
    """Estimate the bits that a weight takes, with its scales and zero points."""
    blocks = weight.data.shape[1] // choose_block(form, weight.data.shape[1]) if weight.conv else 1
    return weight.data.size * form.bits + (64 * weight.data.shape[0] * blocks if form.code_bits else 0)
