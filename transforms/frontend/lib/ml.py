"""Holds what the operators of ai.onnx.ml share: their input, their labels and the transforms of their scores.

The standard says little about these operators, and every exporter writes for ONNX Runtime, so that is what we follow.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.naming import node_label
from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.frontend.registry import rule
from onnx2mnn.transforms.ir import Builder, Refusal, Value, dims, require, require_supported, unsupported
from onnx2mnn.transforms.ir.dtypes import FLOAT32, INT64

ml_rule = functools.partial(rule, last=5, domain="ai.onnx.ml", overridable=True)

Floats = Sequence[float] | None
Integers = Sequence[int] | None
Strings = Sequence[str] | None

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""The values of `post_transform`, in the order in which TreeEnsemble numbers them."""
INTEGER_LABELS = "integer labels only"
_WINITZKI = 0.147


def as_samples(b: Builder, x: Value) -> Value:
    """Return `x` as float32 [samples, features]. A vector is one sample."""
    if x.shape is None:
        x = b.reshape(x, [-1, b.dim(x, -1)])
    return b.cast(b.unsqueeze(x, 0) if x.rank == 1 else b.with_rank(x, 2), FLOAT32)


def read_matrix(numbers: Floats, rows: int, name: str) -> Array:
    """Return an attribute as a matrix of that many rows."""
    require(numbers and rows > 0 and not len(numbers) % rows, f"{name} does not have {rows} equal rows")
    return np.array(numbers, np.float32).reshape(rows, -1)


def require_features(b: Builder, x: Value, count: int) -> Value:
    """Return the matrix `x`, and refuse it if it cannot have `count` columns."""
    require(dims.may_equal(x.dims[1], count), f"it takes {count} features, not {x.dims[1]}")
    return b.assume(x, shape=(x.dims[0], count))


def transform_scores(b: Builder, scores: Value, name: str) -> Value:
    """Apply a `post_transform` to [samples, scores]. A lone score is changed by PROBIT only."""
    require_supported("post_transform", name, TRANSFORMS)
    if name == "PROBIT":
        return _probit(b, scores)
    if name == "NONE" or scores.dims[1] == 1:
        return scores
    if name == "LOGISTIC":
        return b.sigmoid(scores)
    if name == "SOFTMAX":
        return b.softmax(scores, 1)
    top = b.reduce("max", scores, 1, keep=True)
    counted = b.abs(scores) > 1e-7
    powers = b.where(counted, b.exp(scores - top), 0)
    return b.where(counted, powers, scores * b.exp(-top)) / b.reduce("sum", powers, 1, keep=True)


def _probit(b: Builder, p: Value) -> Value:
    """Compute the normal quantile, by Winitzki's approximation of the inverse error function, as in ONNX Runtime."""
    x = p * 2 - 1
    log = b.log((1 - x) * (1 + x))
    middle = log * 0.5 + 2 / (math.pi * _WINITZKI)
    size = b.sqrt(b.sqrt(middle * middle - log * (1 / _WINITZKI)) - middle) * math.sqrt(2)
    return b.where(x < 0, -size, size)


def score_both_classes(b: Builder, score: Value, transform: str, is_probability: bool) -> Value:
    """Return the scores [samples, 2] of two classes, from the score [samples, 1] of the second."""
    if transform not in TRANSFORMS or transform == "PROBIT":
        raise unsupported("post_transform", f"{transform} with one score for two classes")
    if transform == "LOGISTIC":
        return b.sigmoid(b.concat([-score, score], 1))
    return b.concat([1 - score if is_probability else -score, score], 1)


def classify(b: Builder, score: Value, threshold: float) -> Value:
    """Return the class of each score [samples, 1]: 1 if it is above the threshold, and else 0."""
    return b.cast(b.squeeze(score, 1) > threshold, INT64)


class Classes:
    """Holds the labels of a classifier."""

    def __init__(self, node: NodeInfo, integers: Integers, strings: Strings) -> None:
        require(bool(integers) != bool(strings), "it must have either integer or string labels")
        self.node, self.integers, self.count = node, integers, len(integers or strings or ())

    def look_up(self, b: Builder, positions: Value) -> Value | Refusal:
        """Return the labels at `positions`.

        Strings are refused only if something reads them, so the scores still convert.
        """
        if not self.integers:
            return Refusal(
                "input-type",
                f"the labels of node {node_label(self.node.proto)} are strings, and MNN has no string tensors",
                "train on integer labels (scikit-learn's LabelEncoder makes them) and export again, or keep only the "
                "scores with --outputs",
            )
        if list(self.integers) == list(range(self.count)):
            return positions
        return b.gather(b.const(self.integers, INT64), b.assume(positions, bounds=(0, self.count - 1)))
