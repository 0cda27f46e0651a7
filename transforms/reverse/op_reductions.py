"""These rules convert reductions, running sums, Softmax and normalisations."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_pair
from onnx2mnn.schema.enums import Layout, ReduceKind
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32, INT64
from onnx2mnn.transforms.reverse import views
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import OnnxValue, inexpressible, static_sizes
from onnx2mnn.transforms.reverse.inference import NeedsOpset
from onnx2mnn.transforms.reverse.op_shapes import permute_axes, slice_shape, unknown_sizes
from onnx2mnn.transforms.reverse.registry import Call, rule

_AXES_AS_INPUT_SINCE, _LAYER_NORM_SINCE, _RMS_NORM_SINCE = 18, 17, 23
_REDUCTIONS = {
    ReduceKind.SUM: "ReduceSum",
    ReduceKind.ASUM: "ReduceL1",
    ReduceKind.SUMSQ: "ReduceSumSquare",
    ReduceKind.MEAN: "ReduceMean",
    ReduceKind.MAXIMUM: "ReduceMax",
    ReduceKind.MINIMUM: "ReduceMin",
    ReduceKind.PROD: "ReduceProd",
    ReduceKind.ANY: "ReduceMax",
    ReduceKind.ALL: "ReduceMin",
}
_MAKING_SCORES = ("MatMul", "Conv", "ConvTranspose", "Softmax", "LayerNormalization", "Tanh", "Sigmoid", "GRU", "LSTM")
_LONGEST_SEARCH = 256
_OF_TWO = {"ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}


def reduce_axes(
    b: OnnxBuilder, op_type: str, x: OnnxValue, axes: OnnxValue | Sequence[int] | None, keep: bool = True
) -> OnnxValue:
    axes = axes if axes is None or isinstance(axes, OnnxValue) else b.const(axes, INT64)
    if axes is None or b.opset >= _AXES_AS_INPUT_SINCE or op_type == "ReduceSum":
        computed = axes is not None and axes.const is None
        sizes = unknown_sizes(x, 0 if keep else -axes.size if axes.size else None) if axes and computed else None
        return b.op(op_type, x, axes and views.to_int_vector(b, axes), keepdims=int(keep), sizes=sizes)
    if axes.const is None:
        raise NeedsOpset(f"{op_type} over computed axes", _AXES_AS_INPUT_SINCE)
    return b.op(op_type, x, axes=axes.ints(), keepdims=int(keep))


@rule("Reduction")
def reduction(b: OnnxBuilder, call: Call, x: OnnxValue, given: OnnxValue | None = None) -> OnnxValue:
    table = call.table(params.Reduction)
    op_type, axes = _REDUCTIONS[table.kind], given if table.axes is None else table.axes or None
    if table.kind in (ReduceKind.ANY, ReduceKind.ALL):
        flags = b.op("Greater", x, 0) if table.kind == ReduceKind.ANY and x.dtype != BOOL else b.to_bool(x)
        return b.to_bool(reduce_axes(b, op_type, b.cast(flags, INT32), axes, table.keep_dims))
    match x:
        case OnnxValue("Concat", [OnnxValue("Unsqueeze", [left, at]), OnnxValue("Unsqueeze", [right, again])]) if (
            at is again
        ):
            stacked = at.scalar == x.attributes["axis"] == 0 and table.axes == [0] and not table.keep_dims
            if stacked and op_type in _OF_TWO and not x.is_float:  # the runtime's way to exact integers
                return b.op(_OF_TWO[op_type], b.to_number(left), b.to_number(right))
    return reduce_axes(b, op_type, b.to_number(x), axes, table.keep_dims)


@rule("ArgMax", "ArgMin")
def arg_extreme(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table = call.table(params.ArgMax)
    if call.layout == Layout.NC4HW4 or table.top_k > 1 or table.output_values:
        raise inexpressible("it has Caffe's form")
    return b.op(call.op.type, b.to_number(x), axis=table.axis, keepdims=0)


@rule("CumSum")
def cumsum(b: OnnxBuilder, call: Call, x: OnnxValue, axis: OnnxValue) -> OnnxValue:
    table = call.table(params.CumSum)
    axis = views.to_int_scalar(b, axis)
    return b.op("CumSum", b.to_number(x), axis, exclusive=int(table.exclusive), reverse=int(table.reverse))


@rule("CumProd")
def cumprod(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    return b.op("CumProd", x, b.const(call.table(params.Axis).axis, INT64))


@rule("Softmax")
def softmax(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    """Convert Softmax. For a row that is -inf throughout, the runtime gives zeros and ONNX gives NaN."""
    y = b.op("Softmax", x, axis=call.table(params.Axis).axis)
    return b.op("Where", b.op("IsNaN", y), b.const(0, y.dtype), y, sizes=y.shape) if _may_be_masked(x) else y


def _may_be_masked(scores: OnnxValue) -> bool:
    """Return whether -inf can come into the scores from a constant, or from an input that is added to them."""
    waiting, seen = [scores], {scores}
    while waiting and len(seen) < _LONGEST_SEARCH:
        x = waiting.pop()
        if x.const is not None and np.isinf(x.const).any():
            return True
        if x.kind == "Add" and any(_is_graph_input(term) for term in x.args):
            return True
        if x.kind == "ConstantOfShape" and np.isinf(x.attributes.get("value", 0)).any():
            return True
        if x.kind not in _MAKING_SCORES:
            fresh = {term for term in x.args if term.is_float} - seen
            seen |= fresh
            waiting += fresh
    return bool(waiting)


def _is_graph_input(x: OnnxValue) -> bool:
    source = views.trace_views(x)[-1]
    return source.node is None and source.const is None


@rule("LRN")
def local_response_norm(b: OnnxBuilder, call: Call, x: OnnxValue) -> OnnxValue:
    table = call.table(params.Lrn)
    if table.region_type or not table.size % 2:
        raise inexpressible("it normalises within a channel, or over an even number of them")
    return b.op("LRN", x, size=table.size, alpha=table.alpha, beta=table.beta, bias=table.bias)


@rule("LayerNorm")
def layer_norm(b: OnnxBuilder, call: Call, x: OnnxValue, residual: OnnxValue | None = None) -> OnnxValue:
    table = call.table(params.LayerNorm)
    if residual or Layout.NC4HW4 in (call.layout, call.op.default_layout):
        raise inexpressible("it has the packed form of MNN's language models")
    gamma, beta = decode_pair(table.gamma, table.beta, table.external, call.walker.file)
    affine = (gamma, beta) if gamma.size and beta.size else None
    axes = list(table.axes or ())
    if table.group > 1:
        rows = _normalize(b, views.reshape(b, x, [0, table.group, -1]), 1, table, affine)
        return views.reshape(b, rows, slice_shape(b, x))
    if axes and (axes[-1] == -1 or axes[-1] == x.rank - 1):  # then only the number of axes counts
        return _normalize(b, x, len(axes), table, affine)
    if not axes:
        raise inexpressible("it has no axes")
    inner = [range(x.rank)[axis] for axis in axes]
    perm = [*(axis for axis in range(x.rank) if axis not in inner), *inner]
    y = _normalize(b, permute_axes(b, x, perm), len(inner), table, affine)
    return permute_axes(b, y, np.argsort(perm).tolist())


def _normalize(
    b: OnnxBuilder, x: OnnxValue, count: int, table: params.LayerNorm, affine: tuple[Array, Array] | None
) -> OnnxValue:
    """Normalise `x` over its last `count` axes."""
    sizes = static_sizes(None if x.shape is None else x.shape[-count:])
    per_channel = x.shape and count == x.rank - 2 and (count > 1 or sizes is None)
    if per_channel and not (affine or table.rms) and isinstance(channels := x.dims[1], int):
        ones = np.ones(channels, np.float32)
        return b.op("InstanceNormalization", x, ones, 0 * ones, epsilon=table.epsilon)
    if affine:
        width = math.prod(sizes) if sizes else None
        target = sizes or ([-1] if count == 1 else slice_shape(b, x, -count))
        gamma, beta = (views.reshape(b, b.const(part[:width]), target) for part in affine)
    else:
        gamma = beta = b.op("ConstantOfShape", slice_shape(b, x, -count), value=np.ones(1, np.float32))
    shift = beta if affine and affine[1].any() else None
    if not table.rms and b.opset >= _LAYER_NORM_SINCE:
        return b.op("LayerNormalization", x, gamma, shift, axis=-count, epsilon=table.epsilon)
    if table.rms and b.opset >= _RMS_NORM_SINCE:
        y = b.op("RMSNormalization", x, gamma, axis=-count, epsilon=table.epsilon)
    else:
        y = _normalize_by_arithmetic(b, x, range(-count, 0), table)
        y = b.op("Mul", y, gamma, sizes=x.shape) if affine else y
    return b.op("Add", y, shift, sizes=x.shape) if shift else y


def _normalize_by_arithmetic(b: OnnxBuilder, x: OnnxValue, axes: Sequence[int], table: params.LayerNorm) -> OnnxValue:
    centred = x if table.rms else b.op("Sub", x, reduce_axes(b, "ReduceMean", x, axes))
    variance = reduce_axes(b, "ReduceMean", b.op("Mul", centred, centred), axes)
    return b.op("Div", centred, b.op("Sqrt", b.op("Add", variance, table.epsilon)))
