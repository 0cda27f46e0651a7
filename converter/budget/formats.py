"""The forms in which a layer can be stored, and their sizes."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from onnx2mnn.converter.budget.float_model import Layer
from onnx2mnn.transforms.backend.storage.weights import LANES
from onnx2mnn.transforms.backend.storage.widening import table_bits

_BLOCKS = (128, 64, 32)
_TABLE_OPS = 2000
"""The bytes of the ops that unpack a table's codes, roughly."""


class Format(NamedTuple):
    """`bits` are those of an integer code, or 16 for float16, or 32 for the weight as the model has it."""

    bits: int = 32
    block: int | None = None
    """How many input channels share a scale. By default a whole filter or row does."""
    symmetric: bool = False
    int8: bool = False
    """Whether the layer runs on the int8 kernel."""

    @property
    def is_coded(self) -> bool:
        return self.bits <= 8

    def __str__(self) -> str:
        if self.int8 or not self.is_coded:
            return "int8 kernel" if self.int8 else f"float{self.bits}"
        return f"{self.bits} bits" + (f" in blocks of {self.block}" if self.block else "")


EXACT, HALF, INT8 = Format(), Format(16), Format(8, symmetric=True, int8=True)


def blocks_of(layer: Layer) -> list[int]:
    """The blocks that the runtime takes for this layer."""
    channels = layer.shape[1] if layer.is_dense else 0 if layer.conv else layer.values.shape[1]
    return [block for block in range(LANES, channels // 2 + 1, LANES) if channels % block == 0]


def coded_formats(layer: Layer) -> list[Format]:
    """The integer formats that are worth trying."""
    possible = blocks_of(layer)
    blocks = sorted({min(possible, key=lambda block: abs(math.log(block / x))) for x in _BLOCKS if possible})
    widths = [bits for bits in range(2, 9) if layer.conv or table_bits(bits, layer.values.shape[1]) == bits]
    return [Format(*fields) for fields in itertools.product(widths, [None, *blocks], (False, True))]


def block_length(layer: Layer, form: Format) -> int:
    """How many weights share a scale."""
    return form.block * (math.prod(layer.shape[2:]) if layer.conv else 1) if form.block else layer.values.shape[1]


def size_of(layer: Layer, form: Format, half_scales: bool) -> int:
    """The bytes that the weight takes in the file."""
    count = layer.values.size
    if not form.is_coded:
        return count * min(form.bits, layer.exact_bits) // 8
    scales = count // block_length(layer, form) * (1 if form.symmetric else 2) * (2 if half_scales else 4)
    return count * form.bits // 8 + scales + (64 + (1 << form.bits) if layer.conv else _TABLE_OPS)
