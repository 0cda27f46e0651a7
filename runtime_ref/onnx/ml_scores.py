"""Computes the labels and score transforms of ai.onnx.ml's models, as ONNX Runtime does."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array
from onnx2mnn.runtime_ref.onnx.elementwise import sigmoid


def read_labels(attributes: dict[str, Any]) -> Array:
    if strings := attributes.get("classlabels_strings"):
        return np.array(strings, object)
    return np.array(attributes.get("classlabels_ints") or attributes["classlabels_int64s"], np.int64)


def apply_post_transform(scores: Array, name: str) -> Array:
    scores = scores.astype(np.float32)
    if name == "PROBIT":  # by Winitzki's approximation, and not the exact quantile
        x, a = 2 * scores - 1, 0.147
        log = np.log((1 - x) * (1 + x))
        v = 2 / (np.pi * a) + log / 2
        return np.copysign(np.sqrt(2 * (np.sqrt(v * v - log / a) - v)), x)
    if name == "NONE" or scores.shape[1] == 1:
        return scores
    if name == "LOGISTIC":
        return sigmoid(scores)
    top = scores.max(1, keepdims=True)
    skipped = {"SOFTMAX": False, "SOFTMAX_ZERO": np.abs(scores) <= 1e-7}[name]
    powers = np.where(skipped, 0, np.exp(scores - top))
    return np.where(skipped, scores * np.exp(-top), powers) / powers.sum(1, keepdims=True)


def expand_binary_score(score: Array, transform: str, total: int) -> Array:
    """Return the scores of both classes, given that of the second. Without LOGISTIC, they add up to `total`."""
    if transform == "PROBIT":
        raise NotImplementedError("PROBIT is undefined for one score of two classes")
    pair = sigmoid(np.hstack([-score, score])) if transform == "LOGISTIC" else np.hstack([total - score, score])
    return pair.astype(np.float32)
