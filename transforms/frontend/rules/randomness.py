"""Converts the operators that draw random numbers."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.lib.noise import get_draw_shape, random_normal, random_uniform
from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Value, dims, dtypes, require
from onnx2mnn.transforms.ir.dtypes import BOOL, FLOAT32, INT64, DType

_FEW_COMPARISONS = 1 << 20


def _choose_type(dtype: int | None, like: Value) -> DType:
    return dtypes.from_onnx(dtype) if dtype else like.dtype


def _cast_to_float(b: Builder, numbers: Value, dtype: DType) -> Value:
    require(dtypes.is_float(dtype), "dtype must be a floating-point type")
    return b.cast(numbers, dtype)


@rule("RandomUniform")
def uniform(
    b: Builder, *, shape: list[int], low: float, high: float, dtype: int, seed: float | None, node: NodeInfo
) -> Value:
    return _cast_to_float(b, random_uniform(b, shape, low, high, seed, node), dtypes.from_onnx(dtype))


@rule("RandomNormal")
def normal(
    b: Builder, *, shape: list[int], mean: float, scale: float, dtype: int, seed: float | None, node: NodeInfo
) -> Value:
    return _cast_to_float(b, random_normal(b, shape, mean, scale, seed, node), dtypes.from_onnx(dtype))


@rule("RandomUniformLike")
def uniform_like(
    b: Builder, x: Value, *, low: float, high: float, dtype: int | None, seed: float | None, node: NodeInfo
) -> Value:
    return _cast_to_float(b, random_uniform(b, get_draw_shape(b, x), low, high, seed, node), _choose_type(dtype, x))


@rule("RandomNormalLike")
def normal_like(
    b: Builder, x: Value, *, mean: float, scale: float, dtype: int | None, seed: float | None, node: NodeInfo
) -> Value:
    return _cast_to_float(b, random_normal(b, get_draw_shape(b, x), mean, scale, seed, node), _choose_type(dtype, x))


@rule("Bernoulli", 15)
def bernoulli(b: Builder, p: Value, *, dtype: int | None, seed: float | None, node: NodeInfo) -> Value:
    """Draw 1 with probability p, as the standard's text says. Its function body has 1 - p."""
    return b.cast(random_uniform(b, get_draw_shape(b, p), 0.0, 1.0, seed, node) < p, _choose_type(dtype, p))


@rule("Multinomial", 7)
def multinomial(
    b: Builder, logits: Value, *, sample_size: int, dtype: int, seed: float | None, node: NodeInfo
) -> Value:
    """Draw classes by their cumulative probabilities.

    Draws are scaled to the rounded total, so that a last class of probability 0 is never chosen.
    """
    require(dtypes.from_onnx(dtype) in (dtypes.INT32, INT64), "dtype must be int32 or int64")
    logits = b.with_rank(logits, 2)
    require(logits.dims[1] != 0, "there must be at least one class")
    batch, classes = b.dims(logits)
    edges = b.cumsum(b.softmax(logits), 1)
    u = random_uniform(b, [batch, sample_size], 0.0, 1.0, seed, node) * b.take(edges, 1, classes - 1, 1)
    return b.cast(_count_edges(b, edges, u), dtypes.from_onnx(dtype))


def _count_edges(b: Builder, edges: Value, u: Value) -> Value:
    """Count how many of a row's ascending edges are at most each of its `u`, the last edge aside."""
    batch, classes = b.dims(edges)
    most = dims.high(edges.dims[1])
    if u.length(1) <= 32 or most * u.length(1) <= _FEW_COMPARISONS:
        passed = b.cast(b.unsqueeze(edges, 1) <= b.unsqueeze(u, 2), INT64)
        return b.minimum(b.reduce("sum", passed, 2), classes - 1)
    count, before_row = b.fill(b.dims(u), 0, INT64), b.unsqueeze(b.iota(batch), 1) * classes - 1
    for bit in reversed(range((most - 1).bit_length())):  # bisection, whose memory does not grow with the classes
        trial = b.minimum(count + (1 << bit), classes - 1)
        edge = b.gather(b.flatten(edges), b.as_count(before_row + b.maximum(trial, 1)))
        count = b.where(edge <= u, trial, count)
    return count


@rule("Dropout", 7)
def dropout(
    b: Builder, x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int | None, node: NodeInfo
) -> tuple[Value, Value | None]:
    if training is not None:
        share = b.const(0.5) if ratio is None else b.cast(b.reshape(ratio, []), FLOAT32)
        share = b.where(b.reshape(training, []), share, 0)
        if share.scalar != 0:
            require(share.scalar is None or 0 < share.scalar < 1, "ratio must be at least 0 and below 1")
            mask = random_uniform(b, get_draw_shape(b, x), 0.0, 1.0, seed, node) >= share
            return x * (b.cast(mask, FLOAT32) / (1 - share)), mask
    return x, b.expand_like(b.const(1, BOOL if node.opset >= 10 else x.dtype), x) if node.wants(1) else None
