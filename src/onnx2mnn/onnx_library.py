"""What differs between the releases of the onnx package: the opsets that it knows, and its NumPy types.

Before 1.19 it reads bfloat16 and the other narrow types as wider ones, so every conversion between ONNX's element types
and NumPy's goes through here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, defs, helper, numpy_helper

from onnx2mnn import limits

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

UPGRADE = "upgrade it with: pip install --upgrade onnx ml_dtypes"
FLOAT8E8M0 = 24
_PREVIEW = "ai.onnx.preview"
_NARROW: dict[int, tuple[str, int]] = {
    TensorProto.BFLOAT16: ("bfloat16", 16),
    TensorProto.FLOAT8E4M3FN: ("float8_e4m3fn", 8),
    TensorProto.FLOAT8E4M3FNUZ: ("float8_e4m3fnuz", 8),
    TensorProto.FLOAT8E5M2: ("float8_e5m2", 8),
    TensorProto.FLOAT8E5M2FNUZ: ("float8_e5m2fnuz", 8),
    TensorProto.UINT4: ("uint4", 4),
    TensorProto.INT4: ("int4", 4),
    TensorProto.FLOAT4E2M1: ("float4_e2m1fn", 4),
}
"""The types that onnx 1.18 widens, each with its name in ml_dtypes and its bits."""
_NARROW_CODES = {name: code for code, (name, _) in _NARROW.items()}
_NEWEST_TYPE = 28


def too_old_for(opsets: Mapping[str, int]) -> str:
    """Why the installed onnx lacks the definitions for these opsets, which we have read ourselves, or else ""."""
    opset, newest = opsets.get("", 0), defs.onnx_opset_version()
    if newest < opset <= limits.NEWEST_OPSET:
        return f"the model uses opset {opset}, and the installed onnx {onnx.__version__} knows only up to {newest}"
    if _PREVIEW in opsets and all(schema.domain != _PREVIEW for schema in defs.get_all_schemas()):
        return f"the model uses the domain {_PREVIEW}, which the installed onnx {onnx.__version__} does not know"
    return ""


def is_newer_type(code: int) -> bool:
    """Whether a type that `numpy_type` does not know is one that later releases do."""
    return TensorProto.FLOAT4E2M1 <= code <= _NEWEST_TYPE


@functools.cache
def numpy_type(code: int) -> np.dtype[Any]:
    """The type with this `TensorProto` number. Raises `KeyError` for one that is not known."""
    return np.dtype(vars(ml_dtypes)[_NARROW[code][0]] if code in _NARROW else helper.tensor_dtype_to_np_dtype(code))


def type_code(dtype: np.dtype[Any]) -> int:
    return _NARROW_CODES.get(dtype.name) or int(helper.np_dtype_to_tensor_dtype(dtype))


def to_array(tensor: TensorProto) -> Array:
    if tensor.data_type not in _NARROW:
        return numpy_helper.to_array(tensor)
    bits = _NARROW[tensor.data_type][1]
    unit = "<u2" if bits > 8 else "u1"
    codes = np.frombuffer(tensor.raw_data, unit) if tensor.raw_data else np.array(tensor.int32_data).astype(unit)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=1).ravel()[: math.prod(tensor.dims)]
    return codes.view(numpy_type(tensor.data_type)).reshape(tensor.dims)


def from_array(array: Array, name: str | None = None) -> TensorProto:
    if (code := _NARROW_CODES.get(array.dtype.name)) is None:
        return numpy_helper.from_array(array, name)
    data = np.frombuffer(array.tobytes(), np.uint8)
    if _NARROW[code][1] == 4:
        pairs = np.pad(data & 15, (0, data.size % 2))
        data = pairs[::2] | pairs[1::2] << 4
    return TensorProto(name=name, data_type=code, dims=array.shape, raw_data=data.tobytes())


def encode_field_head(number: int, length: int) -> bytes:
    """Encode the head of a protobuf field of `length` bytes, for contents that are too large to give to the library."""
    head = bytearray()
    for value in number << 3 | 2, length:
        while value > 0x7F:
            head.append(value & 0x7F | 0x80)
            value >>= 7
        head.append(value)
    return bytes(head)
