"""These kernels compute the linear models and support vector machines of ai.onnx.ml."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size
from onnx2mnn.runtime_ref.onnx.elementwise import sigmoid
from onnx2mnn.runtime_ref.onnx.ml_scores import apply_post_transform, expand_binary_score, read_labels
from onnx2mnn.runtime_ref.onnx.registry import ML, kernel


def _reshape_to_rows(x: Array, numbers: Sequence[float]) -> Array:
    """Reshape an attribute into rows that are as long as the samples of `x`."""
    rows = np.reshape(numbers, (-1, x.shape[-1]))
    check_size((len(np.atleast_2d(x)), len(rows)), np.float64)
    return rows


def _multiply_rows(x: Array, numbers: Sequence[float]) -> Array:
    return np.atleast_2d(x) @ _reshape_to_rows(x, numbers).T


@kernel("LinearRegressor", domain=ML)
def linear_regressor(
    x: Array, *, coefficients: Sequence[float], intercepts: Sequence[float] = (0,), targets: int, post_transform: str
) -> Array:
    return apply_post_transform(_multiply_rows(x, coefficients) + intercepts, post_transform)


@kernel("LinearClassifier", domain=ML)
def linear_classifier(
    x: Array, *, coefficients: Sequence[float], intercepts: Sequence[float] = (0,), post_transform: str, **rest: Any
) -> tuple[Array, Array]:
    scores, labels = _multiply_rows(x, coefficients) + intercepts, read_labels(rest)
    if scores.shape[1] == 1:
        return labels.take(scores[:, 0] > 0), expand_binary_score(scores, post_transform, 1)
    return labels[scores.argmax(1)], apply_post_transform(scores, post_transform)


def _evaluate_svm_kernel(x: Array, attributes: dict[str, Any]) -> Array:
    """Return the SVM's kernel function of each sample and each support vector, as [samples, support vectors]."""
    kind, vectors = attributes["kernel_type"], attributes["support_vectors"]
    gamma, coef0, degree = attributes.get("kernel_params") or (0, 0, 0)
    if kind == "RBF":
        distances = [np.square(np.atleast_2d(x) - row).sum(1) for row in _reshape_to_rows(x, vectors)]
        return np.exp(-gamma * np.stack(distances, 1))
    products = _multiply_rows(x, vectors)
    if kind == "LINEAR":
        return products
    return np.tanh(gamma * products + coef0) if kind == "SIGMOID" else (gamma * products + coef0) ** degree


@kernel("SVMRegressor", domain=ML)
def svm_regressor(
    x: Array, *, coefficients: Sequence[float], rho: Sequence[float], n_supports: int, one_class: int, **rest: Any
) -> Array:
    y = _multiply_rows(_evaluate_svm_kernel(x, rest) if n_supports else x, coefficients) + rho[0]
    return (np.where(y > 0, 1, -1) if one_class else y).astype(np.float32)


def _couple_pairwise(beats: Array) -> Array:
    """Return LIBSVM's class probabilities for one sample, from the chance `beats[i, j]` that class i beats class j."""
    count = len(beats)
    q, p = np.diag(np.square(beats).sum(0)) - beats * beats.T, np.full(count, 1 / count)
    for _ in range(100):
        if not np.abs(q @ p - p @ q @ p).max() >= 0.005 / count:
            break
        for i in range(count):
            p[i] += (p @ q @ p - q[i] @ p) / q[i, i]
            p /= p.sum()
    return p


@kernel("SVMClassifier", domain=ML)
def svm_classifier(
    x: Array,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    vectors_per_class: Sequence[int] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    post_transform: str,
    **rest: Any,
) -> tuple[Array, Array]:
    labels = read_labels(rest)
    count = len(labels)
    if not any(vectors_per_class):
        scores = _multiply_rows(x, coefficients) + rho[0]
        high = scores.max(1) >= 0.5 if min(coefficients) >= 0 else scores.max(1) > 0
        best = np.where(high & (count == 2 and not prob_a), 1, scores.argmax(1))
        return labels[best], apply_post_transform(scores, post_transform)
    cuts = np.cumsum(vectors_per_class)[:-1]
    values = np.split(_evaluate_svm_kernel(x, rest), cuts, 1)
    duals = np.split(np.reshape(coefficients, (count - 1, -1)), cuts, 1)
    check_size((len(values[0]), count, count), np.float64)
    votes, beats, decisions = np.zeros((len(values[0]), count)), np.zeros((len(values[0]), count, count)), []
    for pair, (i, j) in enumerate(itertools.combinations(range(count), 2)):
        decision = values[i] @ duals[i][j - 1] + values[j] @ duals[j][i] + rho[pair]
        decisions.append(decision)
        votes[np.arange(len(votes)), np.where(decision > 0, i, j)] += 1
        if prob_a:
            beats[:, i, j] = np.clip(1 - sigmoid(decision * prob_a[pair] + prob_b[pair]), 1e-7, 1 - 1e-7)
            beats[:, j, i] = 1 - beats[:, i, j]
    scores = np.reshape(list(map(_couple_pairwise, beats)), votes.shape) if prob_a else np.stack(decisions, 1)
    if scores.shape[1] == 1:
        return labels[votes.argmax(1)], expand_binary_score(scores, post_transform, int(post_transform != "NONE"))
    return labels[votes.argmax(1)], apply_post_transform(scores, post_transform)
