"""Refuses a model whose own constants show that an input needs more than the int32 in which it is fed."""

from __future__ import annotations

from onnx2mnn.transforms.ir import Refusal, Value, dtypes, ops
from onnx2mnn.transforms.ir.primitive import Input

_RELATIONS = ops.Comparison, ops.Minimum, ops.Maximum, ops.Sub
_LARGEST_DATUM = 2**61
"""Times in nanoseconds are below this. Larger constants are the keys of hashes, or stand for no limit."""


def require_feedable(kind: type[ops.Binary], x: Value, y: Value) -> None:
    """Refuse to compare an input with a constant such as a date in milliseconds, or to take their difference."""
    for operand, const in (x, y), (y, x):
        if not const.const or not const.size or not dtypes.is_wide(const.dtype):
            continue
        low, high = const.bounds
        relates = issubclass(kind, _RELATIONS) or (kind is ops.Add and high < 0)
        nearest = low if low > 0 else min(high, 0)
        if relates and _is_datum(abs(nearest)) and (name := _find_input(operand)):
            cause = f"the constant {nearest} shows that the input '{name}' is beyond int32, which MNN cannot be fed"
            raise Refusal("limit", cause, "export the model to take it in larger units, or from a later origin")


def _is_datum(number: int) -> bool:
    """Return whether a constant beyond int32 looks like real data.

    Powers of two or ten, and their neighbours, are limits that were picked to be out of reach.
    """
    is_round = any(near.bit_count() == 1 or str(near).rstrip("0") == "1" for near in (number - 1, number, number + 1))
    return dtypes.INT32_MAX < number < _LARGEST_DATUM and not is_round


def _find_input(x: Value) -> str | None:
    """Return the name of the model's wide input whose elements `x` holds unchanged, if there is one."""
    while x.prim.moves == slice(1) or isinstance(x.prim, ops.Split):
        x = x.args[0]
    return x.name if isinstance(x.prim, Input) and dtypes.is_wide(x.dtype) else None
