"""Converts window functions and the mel filterbank. With constant operands they are worked out in double precision."""

from __future__ import annotations

import math

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Value, dtypes
from onnx2mnn.transforms.ir.dtypes import FLOAT64


def _sum_cosines(b: Builder, size: Value, periodic: int, datatype: int, first: float, *others: float) -> Value:
    count = b.size(size)
    angles = b.cast(b.iota(count), FLOAT64) * math.tau / b.cast(count if periodic else count - 1, FLOAT64)
    terms = [b.unary("cos", angles * order) * weight for order, weight in enumerate(others, 1)]
    return b.cast(sum(terms[1:], terms[0] + first), dtypes.from_onnx(datatype))


@rule("HannWindow", 17)
def hann_window(b: Builder, size: Value, *, periodic: int, output_datatype: int) -> Value:
    return _sum_cosines(b, size, periodic, output_datatype, 0.5, -0.5)


@rule("HammingWindow", 17)
def hamming_window(
    b: Builder, size: Value, *, periodic: int, output_datatype: int, alpha: float = 25 / 46, beta: float = 21 / 46
) -> Value:
    return _sum_cosines(b, size, periodic, output_datatype, alpha, -beta)


@rule("BlackmanWindow", 17)
def blackman_window(b: Builder, size: Value, *, periodic: int, output_datatype: int) -> Value:
    return _sum_cosines(b, size, periodic, output_datatype, 0.42, -0.5, 0.08)


@rule("MelWeightMatrix", 17)
def mel_weight_matrix(
    b: Builder, bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int
) -> Value:
    count, size = b.size(bands), b.size(length)
    if not all(operand.const for operand in (bands, length, rate, low, high)):
        b.needs_float32("the bins of a mel filterbank")
    # Equal steps in mel are equal ratios of 700 + hertz. One power rounds less than a logarithm and an exponential.
    first, last = (b.cast(b.reshape(edge, []), FLOAT64) for edge in (low, high))
    shares = b.cast(b.iota(count + 2), FLOAT64) / b.cast(count + 2, FLOAT64)
    hertz = b.relu((((last + 700) / (first + 700)) ** shares - 1) * (first + 700) + first)
    edges = b.floor(hertz * b.cast(size + 1, FLOAT64) / b.cast(b.size(rate), FLOAT64))
    left, center, right = (b.take(edges, 0, start, b.greatest(count, 0)) for start in range(3))
    bins = b.unsqueeze(b.cast(b.iota(size // 2 + 1), FLOAT64), 1)
    rising = (bins - center) / b.maximum(center - left, 1)
    falling = (center - bins) / b.maximum(right - center, 1)
    return b.cast(b.relu(b.minimum(rising, falling) + 1), dtypes.from_onnx(output_datatype))
