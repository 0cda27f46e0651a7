"""Encodes constants as the runtime stores them."""

from __future__ import annotations

import numpy as np

from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.lazy import Lazy, Mapped
from onnx2mnn.schema.net import Blob
from onnx2mnn.transforms.ir.dtypes import INT32_MAX, INT32_MIN

_WORTH_A_CAST = 256


def make_blob(data: Lazy) -> Blob:
    """Make the table that stores a constant.

    Integers beyond int32 are clamped. The model's own have been split into pairs by now, so these only mean "no limit".
    """
    if data.dtype.kind == "f":
        return Blob(dims=data.shape, float32s=data)
    if data.dtype.itemsize == 1 and data.size >= _WORTH_A_CAST:
        if data.dtype.kind == "i":
            return Blob(dims=data.shape, dtype=DataType.INT8, int8s=data)
        return Blob(dims=data.shape, dtype=DataType.UINT8, uint8s=data)
    if not np.can_cast(data.dtype, np.int32):
        low = INT32_MIN if data.dtype.kind == "i" else 0
        data = Mapped("clamp", lambda x: np.minimum(np.maximum(x, low), INT32_MAX), [data], np.int32)
    return Blob(dims=data.shape, dtype=DataType.INT32, int32s=data)
