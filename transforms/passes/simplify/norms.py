"""Recognises layer and RMS normalisation that is spelled out in arithmetic."""

from __future__ import annotations

import math

from onnx2mnn.transforms.ir import Builder, Value, dims, has_one_use, ops, rewrite
from onnx2mnn.transforms.ir.facts import last_bit_matters
from onnx2mnn.transforms.ir.graph import Need


def _match_mean(y: Value) -> tuple[Value, tuple[int, ...]] | None:
    """Return the tensor that `y` is the mean of, and the axes, which `y` keeps."""
    match y:
        case Value(ops.ReduceMean(axes=axes, keep=True), [x]) if x.shape is not None:
            return x, axes
    return None


def _match_variance(y: Value) -> tuple[Value, tuple[int, ...], float] | None:
    """Return `x`, the axes and epsilon, if `y` is `mean(x * x) + epsilon`."""
    match y:
        case Value(ops.Add(), [variance, epsilon]) if epsilon.scalar is not None and variance.shape == y.shape:
            match _match_mean(variance):
                case Value(ops.Square(), [x]), axes:
                    return x, axes, epsilon.scalar
    return None


@rewrite((ops.Mul, ops.Div))
def mean_from_sum(b: Builder, y: Value) -> Value | None:
    match y:
        case Value(_, [Value(ops.ReduceSum() as prim, [x]) as total, factor]) if (
            y.is_float and x.shape and has_one_use(total)
        ):
            count = dims.product(x.shape[axis] for axis in prim.axes)
            if isinstance(count, int) and count and factor.scalar and total.shape == y.shape:
                share = factor.scalar if isinstance(y.prim, ops.Mul) else 1 / factor.scalar
                if math.isclose(share * count, 1, rel_tol=2e-7) and not last_bit_matters(y, Need.EXACT):
                    return b.reduce("mean", x, prim.axes, prim.keep)
    return None


@rewrite((ops.Reshape, ops.Unsqueeze))
def keep_reduced_axes(b: Builder, y: Value) -> Value | None:
    """Make a reduction keep its axes if a reshaping puts them back, as in exports of JAX and TensorFlow."""
    total = y.args[0]
    if not isinstance(total.prim, ops.Reduce) or total.args[0].shape is None:
        return None
    kept = tuple(1 if axis in total.prim.axes else size for axis, size in enumerate(total.args[0].dims))
    return b.reduce(total.prim.name, total.args[0], total.prim.axes, True) if kept == y.shape else None


@rewrite((ops.Mul, ops.Div))
def normalisation(b: Builder, y: Value) -> Value | None:
    match y:
        case (
            Value(ops.Div(), [top, Value(ops.Sqrt(), [spread])])
            | Value(ops.Mul(), [top, Value(ops.Rsqrt(), [spread])])
            | Value(ops.Mul(), [Value(ops.Rsqrt(), [spread]), top])
        ) if y.is_float and (found := _match_variance(spread)) and found[0] is top:
            _, axes, epsilon = found
            if axes == tuple(range(top.rank - len(axes), top.rank)):
                is_centred = isinstance(top.prim, ops.Sub) and _match_mean(top.args[1]) == (top.args[0], axes)
                return b.layer_norm(top.args[0] if is_centred else top, len(axes), epsilon, rms=not is_centred)
    return None
