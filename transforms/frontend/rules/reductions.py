"""Converts reductions, running totals and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.shapes import mark_axes, squeeze
from onnx2mnn.transforms.ir import Builder, Size, Value, require
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64
from onnx2mnn.transforms.ir.ops import ReduceName, neutral
from onnx2mnn.transforms.ir.scanning import scan_by_doubling, shift_along

Reducer = Callable[..., Value]
"""A function `reduce(name, x, keep)` that reduces over a node's axes. `keep` defaults to the node's `keepdims`."""


def _reduction_rule(formula: Callable[[Builder, Value, Reducer], Value]) -> Callable[..., Value]:
    def transform(
        b: Builder, x: Value, axes: Value | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Value:
        def reduce(name: ReduceName, y: Value, keep: bool = bool(keepdims)) -> Value:
            if axes is None or axes.size == 0:
                return b.reduce(name, y, [] if noop_with_empty_axes else None, keep)
            if axes.const:
                return b.reduce(name, y, axes.ints(), keep)
            return _reduce_dynamic(b, name, y, axes, keep, none_means_all=not noop_with_empty_axes)

        return b.cast(formula(b, x, reduce), x.dtype)

    return transform


def _reduce_dynamic(b: Builder, name: ReduceName, x: Value, axes: Value, keep: bool, none_means_all: bool) -> Value:
    """Reduce over axes that are known only at run time.

    Each axis in turn is split in two, of which the first is reduced. That has size 1 if the axis is not listed.
    """
    marks = mark_axes(b, axes, x.rank)
    if none_means_all and axes.size is None:
        marks |= b.equal(b.count(b.dims(axes)), 0)
    listed = b.sizes(b.cast(marks, INT64))
    total: Size = 1
    for axis, chosen in enumerate(listed):
        sizes = b.dims(x)
        outer, inner = b.count(sizes[:axis]), b.count(sizes[axis + 1 :])
        is_listed = b.equal(chosen, 1)
        gone, left = b.where(is_listed, sizes[axis], 1), b.where(is_listed, 1, sizes[axis])
        part = b.reduce("sum" if name == "mean" else name, b.reshape(x, [outer, gone, left * inner]), 1)
        x, total = b.reshape(part, [*sizes[:axis], left, *sizes[axis + 1 :]]), total * gone
    x = x / b.cast(b.greatest(total, 1), x.dtype) if name == "mean" else x
    return x if keep else squeeze(b, x, axes)


def _as_float(b: Builder, x: Value) -> Value:
    return x if x.is_float else b.cast(x, FLOAT32)


def _log_sum_exp(b: Builder, x: Value, reduce: Reducer) -> Value:
    """Compute log(sum(exp(x))) with the maximum taken out.

    An infinite maximum cannot be subtracted, so it is passed on directly.
    """
    x = _as_float(b, x)
    top = reduce("max", x, True)
    total = reduce("sum", b.exp(x - b.where(b.abs(top) < math.inf, top, 0)))
    top = b.reshape_like(top, total)
    return b.where(b.abs(top) < math.inf, b.log(total) + top, top)


_FORMULAS: dict[str, Callable[[Builder, Value, Reducer], Value]] = {
    "Sum": lambda b, x, reduce: reduce("sum", x),
    "Mean": lambda b, x, reduce: reduce("mean", x),
    "Prod": lambda b, x, reduce: reduce("prod", x),
    "Max": lambda b, x, reduce: reduce("max", x),
    "Min": lambda b, x, reduce: reduce("min", x),
    "L1": lambda b, x, reduce: reduce("sum", b.abs(x)),
    "L2": lambda b, x, reduce: b.sqrt(reduce("sum", b.square(_as_float(b, x)))),
    "SumSquare": lambda b, x, reduce: reduce("sum", b.square(x)),
    "LogSum": lambda b, x, reduce: b.log(reduce("sum", _as_float(b, x))),
    "LogSumExp": _log_sum_exp,
}


def _arg_rule(smallest: bool) -> Callable[..., Value]:
    def transform(b: Builder, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
        if select_last_index:
            found = b.as_count(b.dim(x, axis) - 1 - b.argmax(b.flip(x, axis), axis, smallest))
        else:
            found = b.argmax(x, axis, smallest)
        return b.unsqueeze(found, axis) if keepdims else found

    return transform


TABLE = [
    *(rule(f"Reduce{name}")(_reduction_rule(formula)) for name, formula in _FORMULAS.items()),
    rule("ArgMax")(_arg_rule(smallest=False)),
    rule("ArgMin")(_arg_rule(smallest=True)),
]


def _apply_along(b: Builder, x: Value, axis: Value, apply: Callable[[Value, int], Value]) -> Value:
    """Return `apply(x, axis)` for an axis that may be known only at run time."""
    require(axis.size in (1, None), "axis must have one element")
    if axis.const and x.shape is None:
        return b.around(x, axis.scalar, lambda rows: apply(rows, 1))
    if axis.const:
        return apply(x, x.axis(axis.scalar))
    place, positions, shape = b.wrap(b.reshape(axis, []), x.rank), b.iota(x.rank), b.shape(x)
    groups = [positions < place, b.equal(positions, place), positions > place]
    sizes = [b.as_count(b.reduce("prod", b.where(group, shape, 1))) for group in groups]
    return b.reshape_like(apply(b.reshape(x, sizes), 1), x)


@rule("CumSum", 11)
def cumsum(b: Builder, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    return _apply_along(b, x, axis, lambda y, at: b.cumsum(y, at, bool(exclusive), bool(reverse)))


@rule("CumProd", 26)
def cumprod(b: Builder, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    def along(y: Value, at: int) -> Value:
        y = shift_along(b, y, at, 1, bool(reverse), 1) if exclusive else y
        return scan_by_doubling(b, y, at, bool(reverse), 1, lambda p, q: p * q)

    return _apply_along(b, x, axis, along)


@rule("LogCumSumExp", 29)
def log_cumsum_exp(b: Builder, x: Value, *, axis: int) -> Value:
    def log_add_exp(p: Value, q: Value) -> Value:
        top = b.maximum(p, q)
        total = b.where(b.abs(top) < math.inf, top + b.log(b.exp(-b.abs(p - q)) + 1), top)
        return b.where(b.not_equal(p, p), p, b.where(b.not_equal(q, q), q, total))

    return scan_by_doubling(b, x, x.axis(axis), False, neutral("max", x.dtype), log_add_exp)


def _apply_to_rows(b: Builder, x: Value, axis: int, node: NodeInfo, apply: Callable[[Value, int], Value]) -> Value:
    """Apply a function of the softmax family along `axis`. Before opset 13, every axis from `axis` on counts as one."""
    if x.shape is None and node.opset < 13 and axis != -1:
        return b.reshape_like(apply(b.reshape(x, b.count_around(x, axis)), 1), x)
    if node.opset >= 13 or axis == -1 or all(size == 1 for size in x.dims[x.axis(axis) + 1 :]):
        return apply(x, axis)
    return b.reshape_like(apply(b.flatten(x, x.axis(axis)), 1), x)


@rule("Softmax")
def softmax(b: Builder, x: Value, *, axis: int, node: NodeInfo) -> Value:
    return _apply_to_rows(b, x, axis, node, b.softmax)


@rule("LogSoftmax")
def log_softmax(b: Builder, x: Value, *, axis: int, node: NodeInfo) -> Value:
    return _apply_to_rows(b, x, axis, node, lambda y, at: log_softmax_along(b, y, at))


def log_softmax_along(b: Builder, x: Value, axis: int) -> Value:
    shifted = x - b.reduce("max", x, axis, keep=True)
    return shifted - b.log(b.reduce("sum", b.exp(shifted), axis, keep=True))


@rule("Hardmax")
def hardmax(b: Builder, x: Value, *, axis: int, node: NodeInfo) -> Value:
    def along(y: Value, at: int) -> Value:
        if y.shape is None:
            return b.around(y, at, lambda rows: along(rows, 1))
        positions = b.along(b.iota(b.dim(y, at)), at, y.rank)
        return b.cast(b.equal(positions, b.unsqueeze(b.argmax(y, at), y.axis(at))), y.dtype)

    return x if x.size == 0 else _apply_to_rows(b, x, axis, node, along)
