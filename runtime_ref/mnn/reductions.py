"""These kernels compute reductions, running sums and products, ArgMax and Softmax."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from onnx2mnn.runtime_ref.mnn import arithmetic as fn
from onnx2mnn.runtime_ref.mnn.call import LANES, PACKED, OpCall, is_shuffled, kernel, read_int, read_ints, wrap_axis
from onnx2mnn.runtime_ref.mnn.faults import KernelFault, Unreproduced, check_shape, require
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import ReduceKind, member_name
from onnx2mnn.schema.lazy import Array, cut

_FLOAT_MAX = np.finfo(np.float32).max


def _reduce_axis(kind: ReduceKind, x: Array) -> Array:
    """Reduce the middle of three axes."""
    is_float = x.dtype == np.float32
    match kind:
        case ReduceKind.SUM if is_float:
            return fn.sum_in_order(x, LANES if x.shape[2] == 1 else 1)
        case ReduceKind.MEAN if is_float:
            total, count = fn.sum_in_order(x), np.float32(x.shape[1])
            return np.asarray(total / count if x.shape[2] % 4 else total * (1 / count))
        case ReduceKind.SUM:
            return np.asarray(x.sum(1, x.dtype))
        case ReduceKind.PROD:
            return np.asarray(x.prod(1, x.dtype))
        case ReduceKind.MEAN:
            require(x.shape[1], "an integer division by zero kills the process")
            return fn.to_int32(x.sum(1, x.dtype) / x.shape[1])
        case ReduceKind.MAXIMUM | ReduceKind.MINIMUM:
            require(x.shape[1], "it would read from an empty axis")
            best = (np.fmax if kind == ReduceKind.MAXIMUM else np.fmin).reduce(x, 1)
            return np.where(np.isnan(x[:, 0]), x[:, 0], best)  # a NaN survives only in first place
        case ReduceKind.ANY | ReduceKind.ALL if not is_float:
            return np.asarray((x > 0).any(1) if kind == ReduceKind.ANY else x.all(1), np.int32)
    raise KernelFault(f"there is no {x.dtype} kernel for {member_name(kind)}")


def _group_adjacent(axes: Sequence[int]) -> list[list[int]]:
    runs = itertools.groupby(enumerate(sorted(axes)), lambda pair: pair[1] - pair[0])
    return [[axis for _, axis in run] for _, run in runs]


@kernel("Reduction")
def reduction(call: OpCall, x: Array, given: Array | None = None) -> Array:
    table = call.table(params.Reduction)
    listed = table.axes if table.axes is not None else range(x.ndim) if given is None else read_ints(given)
    require(x.itemsize == 4, f"there is no {x.dtype} kernel")
    require(listed or x.size == 1, "with an empty list of axes, most of its output is never written")
    axes = {wrap_axis(axis, x.ndim) for axis in listed}
    shape = check_shape(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
    one_axis = len(listed) == 1 and not isinstance(listed, range)
    if not x.size and all(shape) and (not one_axis or call.inputs[0].layout == PACKED):
        raise Unreproduced("reduce-empty-axis", "of an empty tensor it writes one result at most, and may crash")
    for first, *rest in _group_adjacent(
        list(axes)
    ):  # one run of adjacent axes at a time, which matters to an integer mean
        outer, inner = x.shape[:first], x.shape[first + len(rest) + 1 :]
        rows = x.reshape(math.prod(outer), math.prod(x.shape[first : first + len(rest) + 1]), math.prod(inner))
        x = _reduce_axis(table.kind, rows).reshape(*outer, *[1] * (len(rest) + 1), *inner)
    return x.reshape(shape) if table.keep_dims else x.squeeze(tuple(axes))


@kernel("ArgMax", "ArgMin")
def arg_extreme(call: OpCall, x: Array) -> Array:
    require(call.inputs[0].layout != PACKED, "given NC4HW4, it returns floats in another shape")
    values = fn.view_as_float(x) if call.op.type == "ArgMax" else -fn.view_as_float(x)
    return np.asarray(np.fmax(values, -_FLOAT_MAX).argmax(call.table(params.ArgMax).axis), np.int32)


@kernel("CumSum", accepts="plain")
def cumsum(call: OpCall, x: Array, given: Array) -> Array:
    require(x.itemsize == 4, f"there is no {x.dtype} kernel")
    return accumulate_sums(call, x, given)


def accumulate_sums(call: OpCall, x: Array, given: Array) -> Array:
    table, axis = call.table(params.CumSum), wrap_axis(read_int(given), x.ndim)
    sums = np.cumsum(np.flip(x, axis) if table.reverse else x, axis, x.dtype)
    if table.exclusive:
        sums = np.roll(sums, 1, axis)
        cut(sums, axis, 0, 1)[...] = 0
    return np.flip(sums, axis) if table.reverse else sums


@kernel("CumProd", accepts="plain", floats=True)
def cumprod(call: OpCall, x: Array) -> Array:
    return np.cumprod(x, call.table(params.Axis).axis)


@kernel("Softmax", floats=True)
def softmax(call: OpCall, x: Array) -> Array:
    axis = wrap_axis(call.table(params.Axis).axis, x.ndim)
    require(x.ndim > 1 or not is_shuffled(call.inputs[0]), "it would take an NC4HW4 vector for NCHW")
    if 0 < x.shape[axis] < LANES < math.prod(x.shape[axis + 1 :]):
        powers = fn.exp(x)  # another kernel, which subtracts no maximum
        return np.asarray(powers * (1 / powers.sum(axis, keepdims=True)))
    return fn.softmax(x, axis)
