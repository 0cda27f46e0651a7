"""Converts the classification losses."""

from __future__ import annotations

from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.frontend.rules.gathering import gather_elements
from onnx2mnn.transforms.frontend.rules.reductions import log_softmax_along
from onnx2mnn.transforms.ir import Builder, Value, dtypes, require_supported
from onnx2mnn.transforms.ir.dtypes import INT64


@rule("NegativeLogLikelihoodLoss", 12)
def negative_log_likelihood(
    b: Builder, x: Value, target: Value, weight: Value | None = None, *, ignore_index: int | None, reduction: str
) -> Value:
    require_supported("reduction", reduction, ("none", "sum", "mean"))
    target = b.cast(target, INT64)
    ignores = ignore_index is not None and dtypes.within((ignore_index, ignore_index), target.bounds)
    counted = b.not_equal(target, ignore_index or 0) if ignores else b.const(True)
    target = b.where(counted, target, 0)
    picked = b.squeeze(gather_elements(b, x, b.unsqueeze(target, 1), axis=1), 1)
    weights = b.where(counted, b.const(1, x.dtype) if weight is None else b.gather(weight, target), 0)
    losses = b.where(counted, -picked * weights, 0)
    if reduction == "none":
        return losses
    total = b.reduce("sum", b.flatten(losses))
    return total if reduction == "sum" else total / b.reduce("sum", b.flatten(b.expand_like(weights, losses)))


@rule("SoftmaxCrossEntropyLoss", 12)
def softmax_cross_entropy(
    b: Builder, scores: Value, labels: Value, weight: Value | None = None, *, ignore_index: int | None, reduction: str
) -> tuple[Value, Value]:
    x = log_softmax_along(b, scores, 1)
    return negative_log_likelihood(b, x, labels, weight, ignore_index=ignore_index, reduction=reduction), x
