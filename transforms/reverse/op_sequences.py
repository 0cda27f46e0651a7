"""These rules convert TensorArray ops to ONNX's sequence operators.

The flow tensor is the sequence, and the handle says nothing more.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64, DType
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import OnnxValue, Sizes, TensorList, damaged, inexpressible
from onnx2mnn.transforms.reverse.op_shapes import unknown_sizes
from onnx2mnn.transforms.reverse.registry import Call, rule


def _add_sequence(
    b: OnnxBuilder, op_type: str, inputs: Sequence[OnnxValue], element: DType, shape: Sizes | None, **given: Any
) -> OnnxValue:
    return b.add(op_type, inputs, given, [TensorList(element, shape)])[0]


def _check_flow(flow: OnnxValue) -> TensorList:
    if not isinstance(flow, TensorList):
        raise damaged("its flow input is not a TensorArray")
    return flow


def _cast_element(b: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    return x if x.is_float else b.to_index(x)


def _known_elements(flow: OnnxValue) -> list[OnnxValue] | None:
    """Return the elements of a sequence, if the graph lists them."""
    return flow.args if flow.kind in ("SequenceEmpty", "SequenceConstruct") else None


@rule("TensorArray")
def create(b: OnnxBuilder, call: Call, size: OnnxValue) -> list[OnnxValue]:
    """Make a sequence that is empty whatever its size, since ONNX has no unwritten elements."""
    dtype = FLOAT32 if call.table(params.TensorArray).dtype in (DataType.FLOAT, DataType.DOUBLE) else INT64
    return [_add_sequence(b, "SequenceEmpty", [], dtype, None, dtype=dtypes.to_onnx(dtype))] * 2


@rule("TensorArraySize")
def size(b: OnnxBuilder, call: Call, handle: OnnxValue, flow: OnnxValue) -> OnnxValue:
    return views.unsqueeze(b, b.add("SequenceLength", [_check_flow(flow)], {}, [OnnxValue(INT64, ())])[0], [0])


@rule("TensorArrayRead")
def read(b: OnnxBuilder, call: Call, handle: OnnxValue, index: OnnxValue, flow: OnnxValue) -> OnnxValue:
    if (members := _known_elements(flow)) and index.scalar is not None:
        return members[int(index.scalar)]
    shape = unknown_sizes(flow) if flow.kind == "SplitToSequence" else None
    inputs = [_check_flow(flow), views.to_int_scalar(b, index)]
    return b.add("SequenceAt", inputs, {}, [OnnxValue(flow.dtype, shape)])[0]


@rule("TensorArrayWrite")
def write(b: OnnxBuilder, call: Call, handle: OnnxValue, index: OnnxValue, x: OnnxValue, flow: OnnxValue) -> OnnxValue:
    members, x = _known_elements(flow), _cast_element(b, x)
    if members is None or index.scalar != len(members):
        raise inexpressible("it overwrites an element, as files from TensorFlow do")
    return _add_sequence(b, "SequenceConstruct", [*members, x], x.dtype, x.shape)


@rule("TensorArrayInsert")
def insert(b: OnnxBuilder, call: Call, handle: OnnxValue, index: OnnxValue, x: OnnxValue, flow: OnnxValue) -> OnnxValue:
    if x.is_float != flow.is_float:
        raise damaged("it mixes floats and integers")
    inputs = [_check_flow(flow), _cast_element(b, x), views.to_int_scalar(b, index)]
    return _add_sequence(b, "SequenceInsert", inputs, flow.dtype, x.shape)


@rule("TensorArrayErase")
def erase(b: OnnxBuilder, call: Call, handle: OnnxValue, index: OnnxValue, flow: OnnxValue) -> OnnxValue:
    return _add_sequence(b, "SequenceErase", [_check_flow(flow), views.to_int_scalar(b, index)], flow.dtype, None)


@rule("TensorArraySplit")
def split(
    b: OnnxBuilder, call: Call, handle: OnnxValue, x: OnnxValue, lengths: OnnxValue, flow: OnnxValue
) -> OnnxValue:
    """Split a tensor into a sequence. A single length is that of every part."""
    table, x = call.table(params.TensorArray), _cast_element(b, x)
    if lengths.scalar == 1 and not table.keep_dims:
        return _add_sequence(b, "SplitToSequence", [x], x.dtype, unknown_sizes(x, -1), axis=table.axis, keepdims=0)
    sizes = views.to_int_scalar(b, lengths) if lengths.size == 1 else views.to_int_vector(b, lengths)
    return _add_sequence(b, "SplitToSequence", [x, sizes], x.dtype, unknown_sizes(x), axis=table.axis)


@rule("TensorArrayConcat")
def concat(b: OnnxBuilder, call: Call, handle: OnnxValue, flow: OnnxValue) -> OnnxValue:
    table = call.table(params.TensorArray)
    joined = OnnxValue(flow.dtype, unknown_sizes(flow, int(table.new_axis)))
    attributes = {"axis": table.axis, "new_axis": int(table.new_axis)}
    return b.add("ConcatFromSequence", [_check_flow(flow)], attributes, [joined])[0]
