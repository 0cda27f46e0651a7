"""TensorArray ops as ONNX's sequence operators. The flow tensor is the sequence, and the handle says nothing more."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64, DType
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import Builder
from onnx2mnn.transforms.reverse.graph import Sizes, TensorList, Value, damaged, inexpressible
from onnx2mnn.transforms.reverse.op_shapes import unknown_sizes
from onnx2mnn.transforms.reverse.registry import Call, rule


def _made(
    b: Builder, op_type: str, inputs: Sequence[Value], element: DType, shape: Sizes | None, **given: Any
) -> Value:
    return b.add(op_type, inputs, given, [TensorList(element, shape)])[0]


def _list(flow: Value) -> TensorList:
    if not isinstance(flow, TensorList):
        raise damaged("its flow input is not a TensorArray")
    return flow


def _element(b: Builder, x: Value) -> Value:
    return x if x.is_float else b.index(x)


def _members(flow: Value) -> list[Value] | None:
    """The elements, if they are listed in the graph."""
    return flow.args if flow.kind in ("SequenceEmpty", "SequenceConstruct") else None


@rule("TensorArray")
def create(b: Builder, call: Call, size: Value) -> list[Value]:
    """ONNX has no unwritten elements, so it starts empty whatever its size."""
    dtype = FLOAT32 if call.table(params.TensorArray).dtype in (DataType.FLOAT, DataType.DOUBLE) else INT64
    return [_made(b, "SequenceEmpty", [], dtype, None, dtype=dtypes.to_onnx(dtype))] * 2


@rule("TensorArraySize")
def size(b: Builder, call: Call, handle: Value, flow: Value) -> Value:
    return views.unsqueeze(b, b.add("SequenceLength", [_list(flow)], {}, [Value(INT64, ())])[0], [0])


@rule("TensorArrayRead")
def read(b: Builder, call: Call, handle: Value, index: Value, flow: Value) -> Value:
    if (members := _members(flow)) and index.scalar is not None:
        return members[int(index.scalar)]
    shape = unknown_sizes(flow) if flow.kind == "SplitToSequence" else None
    return b.add("SequenceAt", [_list(flow), views.integer(b, index)], {}, [Value(flow.dtype, shape)])[0]


@rule("TensorArrayWrite")
def write(b: Builder, call: Call, handle: Value, index: Value, x: Value, flow: Value) -> Value:
    members, x = _members(flow), _element(b, x)
    if members is None or index.scalar != len(members):
        raise inexpressible("it overwrites an element, as files from TensorFlow do")
    return _made(b, "SequenceConstruct", [*members, x], x.dtype, x.shape)


@rule("TensorArrayInsert")
def insert(b: Builder, call: Call, handle: Value, index: Value, x: Value, flow: Value) -> Value:
    if x.is_float != flow.is_float:
        raise damaged("it mixes floats and integers")
    return _made(b, "SequenceInsert", [_list(flow), _element(b, x), views.integer(b, index)], flow.dtype, x.shape)


@rule("TensorArrayErase")
def erase(b: Builder, call: Call, handle: Value, index: Value, flow: Value) -> Value:
    return _made(b, "SequenceErase", [_list(flow), views.integer(b, index)], flow.dtype, None)


@rule("TensorArraySplit")
def split(b: Builder, call: Call, handle: Value, x: Value, lengths: Value, flow: Value) -> Value:
    """One length is that of every part."""
    table, x = call.table(params.TensorArray), _element(b, x)
    if lengths.scalar == 1 and not table.keep_dims:
        return _made(b, "SplitToSequence", [x], x.dtype, unknown_sizes(x, -1), axis=table.axis, keepdims=0)
    sizes = views.integer(b, lengths) if lengths.size == 1 else views.vector(b, lengths)
    return _made(b, "SplitToSequence", [x, sizes], x.dtype, unknown_sizes(x), axis=table.axis)


@rule("TensorArrayConcat")
def concat(b: Builder, call: Call, handle: Value, flow: Value) -> Value:
    table = call.table(params.TensorArray)
    joined = Value(flow.dtype, unknown_sizes(flow, int(table.new_axis)))
    attributes = {"axis": table.axis, "new_axis": int(table.new_axis)}
    return b.add("ConcatFromSequence", [_list(flow)], attributes, [joined])[0]
