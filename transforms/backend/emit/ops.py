"""Translates each primitive into the MNN op that it is written as."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.enums import BinaryKind, DataType, Layout, PadMode, ReduceKind, Source, UnaryKind
from onnx2mnn.schema.lazy import Held
from onnx2mnn.schema.net import Extra
from onnx2mnn.schema.table import Table
from onnx2mnn.transforms.backend.emit.constants import make_blob
from onnx2mnn.transforms.backend.emit.layers import MnnOp, translate_layer
from onnx2mnn.transforms.backend.quirk import Quirk
from onnx2mnn.transforms.ir import Op, Primitive, dtypes, ops
from onnx2mnn.transforms.ir.dtypes import DType
from onnx2mnn.transforms.target import Target

_UNARY_KINDS = {
    kind: UnaryKind[{ops.Gelu: "GELU_STANDARD", ops.GeluTanh: "GELU"}.get(kind, kind.__name__.upper())]
    for kind in ops.Unary.__subclasses__()
}
_BINARY_NAMES: dict[type[ops.Binary], str] = {
    ops.Div: "REALDIV",
    ops.Fmod: "FLOORMOD",
    ops.SquaredDifference: "SQUARED_DIFFERENCE",
    ops.ShiftLeft: "LEFT_SHIFT",
    ops.ShiftRight: "RIGHT_SHIFT",
    ops.And: "BITWISE_AND",
    ops.Or: "BITWISE_OR",
    ops.Xor: "BITWISE_XOR",
    ops.LessEqual: "LESS_EQUAL",
    ops.NotEqual: "NOT_EQUAL",
}
_FLOAT_NAMES = _BINARY_NAMES | {ops.Mod: "FLOORMOD", ops.Fmod: "MOD"}  # the two remainders trade meanings on floats
_REDUCE_NAMES = {"max": "MAXIMUM", "min": "MINIMUM"}
_WITHOUT_PARAMETERS: dict[type[Primitive], str] = {
    ops.Where: "Select",
    ops.Gather: "GatherV2",
    ops.Shape: "Shape",
    ops.Measure: "Shape",
    ops.Expand: "BroadcastTo",
    ops.Tile: "Tile",
    ops.Det: "Det",
    ops.Iota: "Range",
    ops.NonMaxSuppression: "NonMaxSuppressionV2",
    ops.Assume: "Identity",
    ops.RandomDraw: "Identity",
    ops.Opaque: "Identity",
}

_LESS_COMPARES_BITS = Quirk(
    "less-compares-bits",
    "On x86, `LESS` and `LESS_EQUAL` compare the bits of floats, so that -2 < -1 is false.",
    shown_by="(float[8] a, float[8] b) => (y) { y = Less(a, b) }",
    at=[{"a": [-2] * 8, "b": [-1] * 8}],
    way_round="Write `GREATER`, with the operands swapped.",
)
_SLOW_SQUARE = Quirk.slowness("slow-square", "`SQUARE` takes four times as long as a product.", way_round="Multiply.")


def translate_op(op: Op, target: Target) -> MnnOp:
    """Return the MNN op for a primitive that the back end's passes have left in the graph."""
    prim, inputs = op.prim, op.inputs
    if type(prim) in _WITHOUT_PARAMETERS:
        return MnnOp(_WITHOUT_PARAMETERS[type(prim)])
    match prim:
        case ops.Less() | ops.LessEqual() if _LESS_COMPARES_BITS.is_guarded_for(target):
            kind = BinaryKind.GREATER if isinstance(prim, ops.Less) else BinaryKind.GREATER_EQUAL
            return MnnOp("BinaryOp", params.Binary(kind=kind, dtype=runtime_type(inputs[0].dtype)), inputs[::-1])
        case ops.Binary():
            return MnnOp("BinaryOp", make_binary_table(type(prim), inputs[0].dtype))
        case ops.BitShift(is_left=is_left):
            return MnnOp("BinaryOp", make_binary_table(ops.ShiftLeft if is_left else ops.ShiftRight, inputs[0].dtype))
        case ops.Square() if _SLOW_SQUARE.is_guarded_for(target):
            return MnnOp("BinaryOp", make_binary_table(ops.Mul, inputs[0].dtype), inputs * 2)
        case ops.Unary():
            return MnnOp("UnaryOp", params.Unary(kind=_UNARY_KINDS[type(prim)], dtype=runtime_type(inputs[0].dtype)))
        case ops.Native():
            return MnnOp(prim.op_type, prim.main)
        case ops.Cast():
            return MnnOp("Cast", params.Cast(target=runtime_type(prim.to)))
        case ops.Materialize():
            return MnnOp("Cast", params.Cast(target=runtime_type(inputs[0].dtype)))
        case ops.Relu():
            return MnnOp("ReLU", params.Relu(slope=prim.slope))
        case ops.AddRelu():
            return MnnOp("BinaryOp", params.Binary(kind=BinaryKind.ADD, activation=1))
        case ops.Clip():
            return MnnOp("ReLU6", params.Relu6(min=prim.low, max=prim.high))
        case ops.Elu():
            return MnnOp("ELU", params.Elu(alpha=prim.alpha))
        case ops.Reshape(zero_copies=True) if inputs[1].const:
            return MnnOp("Reshape", params.Reshape(dims=inputs[1].ints(), layout=Layout.NCHW), inputs[:1])
        case ops.Reshape() | ops.Fail():
            return MnnOp("Reshape", params.Reshape(layout=Layout.NCHW))
        case ops.Squeeze() | ops.Unsqueeze():
            return MnnOp(type(prim).__name__, params.Squeeze(axes=prim.axes or None))
        case ops.Slice() | ops.LastRows():
            return MnnOp("StridedSlice", params.StridedSlice(from_type=1))
        case ops.Pad():
            return MnnOp("Padding", params.Pad(mode=PadMode[prim.mode.upper()]))
        case ops.Transpose():
            return MnnOp("Permute", params.Permute(dims=prim.perm))
        case ops.Concat() | ops.Softmax():
            return MnnOp(type(prim).__name__, params.Axis(axis=prim.axis))
        case ops.Stack():
            return MnnOp("Pack", params.Pack())
        case ops.Split():
            return MnnOp("Slice", params.Split(axis=prim.axis, points=prim.sizes, source=Source.ONNX))
        case ops.Relayout():
            source = Layout.NC4HW4 if inputs[0].packed else Layout.NCHW
            return MnnOp("ConvertTensor", params.ConvertLayout(source=source, target=prim.to))
        case ops.Reduce():
            return MnnOp("Reduction", make_reduction_table(prim, inputs[0].dtype))
        case ops.ArgMax():
            return MnnOp("ArgMin" if prim.smallest else "ArgMax", params.ArgMax(top_k=1, axis=prim.axis))
        case ops.CumSum():
            return MnnOp("CumSum", params.CumSum(exclusive=prim.exclusive, reverse=prim.reverse))
        case ops.ScatterRows(combine=combine):
            name = _REDUCE_NAMES.get(combine, combine.upper())
            return MnnOp("ScatterNd", None if combine == "assign" else params.Binary(kind=BinaryKind[name]))
        case ops.GatherElements(axis=0):  # another axis would be one more operand
            return MnnOp("GatherElements")
        case ops.Sort():
            return MnnOp("TopKV2", params.TopK(dtype=runtime_type(inputs[0].dtype), largest=prim.largest))
        case ops.NonZero():
            return MnnOp("Where", Extra())  # without a table, the result is padded to the mask's size
        case ops.RandomStream():
            return MnnOp(f"Random{prim.distribution.title()}", params.Random(seed=prim.seed, low=prim.a, high=prim.b))
    return translate_layer(op)


def runtime_type(dtype: DType) -> DataType:
    return DataType.FLOAT if dtypes.is_float(dtype) else DataType.INT32


def make_binary_table(kind: type[ops.Binary], dtype: DType) -> params.Binary:
    name = (_FLOAT_NAMES if dtypes.is_float(dtype) else _BINARY_NAMES).get(kind, kind.__name__.upper())
    return _make_shared_table(name, dtype)


@functools.cache
def _make_shared_table(name: str, dtype: DType) -> params.Binary:
    """Make each table only once. Tables compare by identity, so ops can be merged only if they share one."""
    return params.Binary(kind=BinaryKind[name], dtype=runtime_type(dtype))


def make_reduction_table(prim: ops.Reduce, dtype: DType) -> params.Reduction:
    kind = ReduceKind[_REDUCE_NAMES.get(prim.name, prim.name.upper())]
    return params.Reduction(kind=kind, axes=prim.axes, keep_dims=prim.keep, dtype=runtime_type(dtype))


def add_cpu_copy(add: Callable[[str, Table | None, list[int]], int], index: int, is_float: bool) -> int:
    """Copy a tensor by an op that no GPU backend has. `add` appends an op, and returns the index of its result."""
    neutral = add("Const", make_blob(Held(np.array(-1 if is_float else 0, np.int32))), [])
    if is_float:
        return add("MatrixBandPart", None, [index, neutral, neutral])
    return add("BinaryOp", make_binary_table(ops.ShiftRight, dtypes.INT32), [index, neutral])
