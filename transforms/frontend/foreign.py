"""Builds ops whose kernels are in the user's app, and not in the stock runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from onnx2mnn.schema.enums import DataType
from onnx2mnn.schema.lazy import Held
from onnx2mnn.schema.net import Attribute, Blob, Extra, ListValue, Plugin
from onnx2mnn.transforms.ir import Builder, Refusal, Size, Value, dims, dtypes
from onnx2mnn.transforms.ir.ops import Result

Output: TypeAlias = "Value | tuple[Any, Sequence[Size | None]]"
"""A value whose type and shape the output has, or a type and sizes. A size of None is known only to the kernel."""


def plugin_op(
    b: Builder,
    name: str,
    inputs: Sequence[Value],
    outputs: Sequence[Output],
    attributes: Mapping[str, Any] | None = None,
) -> list[Value]:
    """Add MNN's Plugin op, which runs the kernel that an app has registered as `name`."""
    return _add(b, Plugin(type=name, attributes=_encode_attributes(attributes)), inputs, outputs)


def extra_op(
    b: Builder,
    name: str,
    inputs: Sequence[Value],
    outputs: Sequence[Output],
    attributes: Mapping[str, Any] | None = None,
    *,
    engine: str = "ONNX",
) -> list[Value]:
    """Add MNN's Extra op, which MNNConvert writes for an unknown operator under --allowCustomOp."""
    return _add(b, Extra(type=name, engine=engine, attributes=_encode_attributes(attributes)), inputs, outputs)


def _add(b: Builder, table: Plugin | Extra, inputs: Sequence[Value], outputs: Sequence[Output]) -> list[Value]:
    op_type = type(table).__name__
    b.note("provider", f"it runs only in an app that has a kernel for the {op_type} op {table.type}")
    return list(b.native(op_type, table, list(inputs), *(_describe_output(b, output) for output in outputs)))


def _describe_output(b: Builder, output: Output) -> Result:
    if isinstance(output, Value):
        return Result(output.dtype, output.shape)
    dtype, sizes = output
    shape = tuple(dims.unknown() if size is None else b.symbol(size) for size in sizes)
    return Result(dtypes.require_numeric(np.dtype(dtype)), shape)


def _encode_attributes(given: Mapping[str, Any] | None) -> list[Attribute]:
    """Return MNN's attributes, sorted by key, since the runtime's generated code finds a key by bisection."""
    items = sorted((given or {}).items(), key=lambda item: item[0].encode())
    return [Attribute(key=key, **_encode_value(key, value)) for key, value in items if value is not None]


def _encode_value(key: str, value: Any) -> dict[str, Any]:
    match value:
        case str():
            return {"s": value}
        case bool() | np.bool_():
            return {"b": bool(value), "i": int(value)}
        case Integral():
            return {"i": _to_int32(key, value).item()}
        case Real():
            return {"f": float(value)}
        case np.ndarray():
            if value.dtype.kind in "biu":
                return {"tensor": Blob(dims=value.shape, dtype=DataType.INT32, int32s=Held(_to_int32(key, value)))}
            return {"tensor": Blob(dims=value.shape, float32s=Held(value.astype(np.float32)))}
        case []:
            return {"items": ListValue(strings=[], ints=[], floats=np.zeros(0, np.float32))}
        case [*items] if all(isinstance(item, str) for item in items):
            return {"items": ListValue(strings=items)}
        case [*items] if all(isinstance(item, Integral) for item in items):
            return {"items": ListValue(ints=_to_int32(key, items).tolist())}
        case [*items] if all(isinstance(item, Real) for item in items):
            return {"items": ListValue(floats=np.array(items, np.float32))}
    raise TypeError(f"the attribute {key} must be a number, text, a list of one of those, or an array")


def _to_int32(key: str, numbers: Any) -> np.ndarray[Any, Any]:
    array = np.asarray(numbers)
    if array.size and not dtypes.INT32_MIN <= int(array.min()) <= int(array.max()) <= dtypes.INT32_MAX:
        raise Refusal("limit", f"the attribute {key} does not fit MNN's 32-bit integers", "use a smaller value")
    return array.astype(np.int32)
