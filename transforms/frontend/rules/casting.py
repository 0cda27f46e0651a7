"""Converts the operators that change a tensor's type."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from onnx2mnn.schema.lazy import Mapped
from onnx2mnn.transforms.frontend.context import get_lowering
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Refusal, Value, dtypes, require, require_supported
from onnx2mnn.transforms.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, DType
from onnx2mnn.transforms.ir.ops import POWERS_OF_TWO, Cast, Reinterpret, RoundToFloat


@rule("Cast", 6, limits="no strings")
def cast(b: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    dtype = dtypes.from_onnx(to)
    if dtype == x.dtype or not dtypes.is_float(dtype) or dtype == FLOAT64:
        return b.cast(x, dtype)
    x = get_lowering(b).float_twins.get(x, x)
    if dtype == FLOAT32 or (dtype == FLOAT16 and not x.const and _fits_float16(x)):
        return b.cast(x, dtype)
    require_supported("round_mode", round_mode, ("up", "down", "nearest"))
    return round_to_type(b, x, dtype, bool(saturate) and dtype.name.startswith("float8"), round_mode)


def _fits_float16(x: Value) -> bool:
    if x.is_float:
        is_widened = isinstance(x.prim, Cast) and x.args[0].dtype == FLOAT16
        return is_widened or (x.dtype.itemsize == 1 and x.dtype.name != POWERS_OF_TWO)
    return bool(dtypes.magnitude(x.bounds) <= 2048)


@rule("CastLike", 15, limits="no strings")
def cast_like(b: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(b, x, to=dtypes.to_onnx(like.dtype), saturate=saturate, round_mode=round_mode)


def round_to_type(b: Builder, x: Value, to: DType, saturate: bool = False, mode: str = "up") -> Value:
    """Round `x` to a float type of under 32 bits."""
    if x.const and to.itemsize == 2:  # as a recipe, so that it can be stored that small
        return b.const(x.const.astype(to), to)
    finite = _count_bits(to) < 8
    return b.cast(b.apply(RoundToFloat(to=to, saturate=saturate or finite, mode=mode), b.cast(x, FLOAT32)), to)


def add_float_twin(b: Builder, exact: Value, twin: Value) -> Value:
    """Return the integers `exact`, whose casts to float will take `twin` instead. Whichever goes unused is dropped."""
    get_lowering(b).float_twins[exact] = twin
    return exact


def _count_bits(dtype: DType) -> int:
    if dtype == BOOL:
        return 8
    return int((ml_dtypes.finfo if dtypes.is_float(dtype) else ml_dtypes.iinfo)(dtype).bits)


@rule("BitCast", 26, limits="a computed double cannot be reinterpreted")
def bit_cast(b: Builder, x: Value, *, to: int) -> Value:
    dtype = dtypes.from_onnx(to)
    require(_count_bits(dtype) == _count_bits(x.dtype), "the two types differ in width")
    if dtype == x.dtype or not (x.is_float or dtypes.is_float(dtype)):
        return b.cast(x, dtype)
    if x.const:
        own = x.dtype
        viewed = Mapped(("view", own, dtype), lambda data: data.astype(own).view(dtype), [x.const], dtype)
        return b.const(viewed)
    if _count_bits(dtype) == 64:
        raise Refusal("input-type", "MNN has no 64-bit tensors to reinterpret", "use 32-bit types")
    b.needs_float32("reinterpreted bits")
    if _count_bits(dtype) == 32:
        return b.cast(b.apply(Reinterpret(to=INT32 if x.is_float else FLOAT32), x), dtype)
    bits = _encode_floats(b, x) if x.is_float else b.cast(x, INT32)
    return decode_floats(b, bits, dtype) if dtypes.is_float(dtype) else b.cast(bits, dtype)


def decode_floats(b: Builder, bits: Value, dtype: DType) -> Value:
    """Return the floats of at most 16 bits that the low bits of an int32 spell."""
    count = 1 << _count_bits(dtype)
    table = np.arange(count).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        return b.gather(b.const(table.astype(np.float32), dtype), bits & count - 1)


def _encode_floats(b: Builder, x: Value) -> Value:
    """Return the bits of a narrow float, from those of the float32 that holds it.

    Every NaN becomes the type's usual one.
    """
    info, word = ml_dtypes.finfo(x.dtype), f"u{x.dtype.itemsize}"  # type: ignore[no-untyped-call]
    smallest = float(info.smallest_normal)
    rounded = b.cast(round_to_type(b, x, x.dtype) if x.dtype == FLOAT16 else x, FLOAT32)
    size, wide = b.abs(rounded), b.apply(Reinterpret(to=INT32), rounded)
    bits = (wide & 0x7FFFFFFF) >> 23 - info.nmant
    if x.dtype.name != POWERS_OF_TWO:
        if info.nexp < 8:
            fraction = b.cast(b.minimum(size, smallest) * (2**info.nmant / smallest), INT32)
            bits = b.where(size < smallest, fraction, bits - (126 + info.minexp << info.nmant))
            bits = b.where(size > float(info.max), int(np.array(np.inf).astype(x.dtype).view(word)), bits)
        bits = bits | (wide >> 31) & 1 << info.bits - 1
    return b.where(b.not_equal(rounded, rounded), int(np.array(np.nan).astype(x.dtype).view(word)), bits)
