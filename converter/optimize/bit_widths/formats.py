"""Lists the formats in which a layer can be stored, and computes their sizes."""

from __future__ import annotations

import itertools
import math

from onnx2mnn.converter.optimize.bit_widths.float_model import WeightLayer
from onnx2mnn.transforms.backend.plan import WeightFormat
from onnx2mnn.transforms.backend.storage.weights import LANES
from onnx2mnn.transforms.backend.storage.widening import choose_table_bits

_BLOCKS = (128, 64, 32)
_TABLE_OPS = 2000
"""The bytes of the ops that unpack a table's codes, roughly."""


def list_blocks(layer: WeightLayer) -> list[int]:
    """Return the blocks that the runtime takes for this layer."""
    channels = layer.shape[1] if layer.is_dense else 0 if layer.conv else layer.values.shape[1]
    return [block for block in range(LANES, channels // 2 + 1, LANES) if channels % block == 0]


def list_integer_formats(layer: WeightLayer) -> list[WeightFormat]:
    """Return the integer formats that are worth trying."""
    possible = list_blocks(layer) if layer.limits.takes_blocks else []
    blocks = sorted({min(possible, key=lambda block: abs(math.log(block / x))) for x in _BLOCKS if possible})
    widths = [bits for bits in range(2, 9) if layer.conv or choose_table_bits(bits, layer.values.shape[1]) == bits]
    misread = layer.limits.misread_widths + (() if layer.limits.takes_least_code else (8,))  # it uses every level
    widths = [bits for bits in widths if bits not in misread]
    return [WeightFormat(*fields) for fields in itertools.product(widths, [None, *blocks], (False, True))]


def count_weights_per_scale(layer: WeightLayer, form: WeightFormat) -> int:
    """Count the weights that share a scale in this format."""
    return form.block * (math.prod(layer.shape[2:]) if layer.conv else 1) if form.block else layer.values.shape[1]


def count_bytes(layer: WeightLayer, form: WeightFormat, half_scales: bool) -> int:
    """Return the bytes that the weight takes in the file."""
    count = layer.values.size
    if not form.code_bits:
        return count * min(form.bits, layer.exact_bits) // 8
    scales = count // count_weights_per_scale(layer, form) * (1 if form.symmetric else 2) * (2 if half_scales else 4)
    return count * form.bits // 8 + scales + (64 + (1 << form.bits) if layer.conv else _TABLE_OPS)
