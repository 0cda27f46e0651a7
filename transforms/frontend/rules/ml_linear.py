"""Converts the linear models and support vector machines of ai.onnx.ml."""

from __future__ import annotations

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.frontend.lib import ml
from onnx2mnn.transforms.frontend.lib.iteration import iterate, iterate_value
from onnx2mnn.transforms.frontend.lib.ml import Classes, Floats, Integers, Strings, ml_rule
from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.ir import Builder, Refusal, Value, require, require_supported
from onnx2mnn.transforms.ir.dtypes import FLOAT32

_LARGEST_EXPANDED_EXPONENT = 32
"""Beyond this, |x|^2 - 2 x.v + |v|^2 cancels too many digits of an RBF kernel's exponent."""
_COUPLING_SWEEPS = 100


def _apply_linear(b: Builder, x: Value, weights: Array, bias: Floats = None) -> Value:
    y = b.matmul(ml.require_features(b, x, weights.shape[1]), b.const(weights, FLOAT32), transpose_b=True)
    require(not bias or len(bias) in (1, len(weights)), "it must have one intercept for each score")
    return y + b.const(bias, FLOAT32) if bias else y


@ml_rule("LinearRegressor")
def linear_regressor(
    b: Builder, x: Value, *, coefficients: Floats, intercepts: Floats, targets: int, post_transform: str
) -> Value:
    require(not intercepts or len(intercepts) == targets, "it must have one intercept for each target")
    scores = _apply_linear(b, ml.as_samples(b, x), ml.read_matrix(coefficients, targets, "coefficients"), intercepts)
    return ml.transform_scores(b, scores, post_transform)


@ml_rule("LinearClassifier", limits=ml.INTEGER_LABELS)
def linear_classifier(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats,
    classlabels_ints: Integers,
    classlabels_strings: Strings,
    multi_class: int,  # only records how it was trained
    post_transform: str,
    node: NodeInfo,
) -> tuple[Value | Refusal, Value]:
    classes, x = Classes(node, classlabels_ints, classlabels_strings), ml.as_samples(b, x)
    count = len(intercepts) if intercepts else len(coefficients or ()) // max(x.length(1), 1)
    require(classes.count > 1 and classes.count == max(count, 2), "it must have a score for each class, or one for two")
    scores = _apply_linear(b, x, ml.read_matrix(coefficients, count, "coefficients"), intercepts)
    if count == 1:
        labels = classes.look_up(b, ml.classify(b, scores, 0))
        return labels, ml.score_both_classes(b, scores, post_transform, is_probability=True)
    return classes.look_up(b, b.argmax(scores, 1)), ml.transform_scores(b, scores, post_transform)


def _decide(
    b: Builder, x: Value, vectors: Array, weights: Array, rho: Floats, kernel: str, parameters: Floats
) -> Value:
    """Return [samples, decisions], from support `vectors` and the `weights` [decisions, vectors] of their kernels."""
    if kernel == "LINEAR":
        return _apply_linear(b, x, weights.astype(np.float64) @ vectors, rho)
    require_supported("kernel_type", kernel, ("POLY", "RBF", "SIGMOID"))
    require(len(parameters or ()) in (0, 3), "kernel_params must hold gamma, coef0 and degree")
    gamma, coef0, degree = parameters or (0.0, 0.0, 0.0)
    if kernel == "RBF":
        return _apply_linear(b, b.exp(_measure_distances(b, x, vectors, gamma) * -gamma), weights, rho)
    products = _apply_linear(b, x, vectors * gamma, [coef0])
    return _apply_linear(b, b.tanh(products) if kernel == "SIGMOID" else products**degree, weights, rho)


def _measure_distances(b: Builder, x: Value, vectors: Array, gamma: float) -> Value:
    """Return the squared distance of each sample from each support vector."""
    x, centre = ml.require_features(b, x, vectors.shape[1]), vectors.mean(0)
    norms = np.square(vectors - centre, dtype=np.float64).sum(1)
    if abs(gamma) * norms.max() > _LARGEST_EXPANDED_EXPONENT:
        return b.reduce("sum", b.square(b.unsqueeze(x, 1) - b.const(vectors)), 2)
    x = x - b.const(centre)
    return _apply_linear(b, x, -2 * (vectors - centre), norms.tolist()) + b.reduce("sum", b.square(x), 1, keep=True)


@ml_rule("SVMRegressor")
def svm_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats,
    support_vectors: Floats,
    n_supports: int,
    rho: Floats,
    kernel_type: str,
    kernel_params: Floats,
    one_class: int,
    post_transform: str,  # ONNX Runtime ignores it
) -> Value:
    require(rho, "the attribute rho is missing")
    x, weights, rho = ml.as_samples(b, x), ml.read_matrix(coefficients, 1, "coefficients"), (rho or ())[:1]
    if n_supports:
        require(weights.size == n_supports, "it must have one coefficient for each support vector")
        vectors = ml.read_matrix(support_vectors, n_supports, "support_vectors")
        y = _decide(b, x, vectors, weights, rho, kernel_type, kernel_params)
    else:
        y = _apply_linear(b, x, weights, rho)
    return b.where(y > 0, 1.0, -1.0) if one_class else y


@ml_rule("SVMClassifier", limits=ml.INTEGER_LABELS)
def svm_classifier(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats,
    support_vectors: Floats,
    vectors_per_class: Integers,
    rho: Floats,
    prob_a: Floats,
    prob_b: Floats,
    kernel_type: str,
    kernel_params: Floats,
    classlabels_ints: Integers,
    classlabels_strings: Strings,
    post_transform: str,
    node: NodeInfo,
) -> tuple[Value | Refusal, Value]:
    """Make one decision for each pair of classes, and choose the class with the most votes."""
    classes, x, rho = Classes(node, classlabels_ints, classlabels_strings), ml.as_samples(b, x), rho or ()
    count = classes.count
    require(rho and count > 1, "it must have rho, and at least two classes")
    if not vectors_per_class or not any(vectors_per_class):
        weights = ml.read_matrix(coefficients, count, "coefficients")
        scores = _apply_linear(b, x, weights, rho[:1])
        best = b.argmax(scores, 1)
        if count == 2 and not prob_a:  # ONNX Runtime takes a high score of either class for the second
            top = b.reduce("max", scores, 1)
            best = b.where(top >= 0.5 if weights.min() >= 0 else top > 0, 1, best)
        return classes.look_up(b, best), ml.transform_scores(b, scores, post_transform)

    vectors = ml.read_matrix(support_vectors, sum(vectors_per_class), "support_vectors")
    duals = ml.read_matrix(coefficients, count - 1, "coefficients")
    fits = len(vectors_per_class) == count and min(vectors_per_class) >= 0 and duals.shape[1] == len(vectors)
    require(fits and len(rho) == count * (count - 1) // 2, "its coefficients do not fit its classes and vectors")
    owners, (first, second) = np.repeat(np.arange(count), vectors_per_class), np.triu_indices(count, 1)
    weights = duals[second - 1] * (owners == first[:, None]) + duals[first] * (owners == second[:, None])
    decisions = _decide(b, x, vectors, weights, rho, kernel_type, kernel_params)
    wins, losses = np.eye(count)[first], np.eye(count)[second]
    votes = _apply_linear(b, b.cast(decisions > 0, FLOAT32), (wins - losses).T, losses.sum(0).tolist())
    labels = classes.look_up(b, b.argmax(votes, 1))
    if prob_a or prob_b:
        is_complete = len(prob_a or ()) == len(prob_b or ()) == len(rho)
        require(is_complete, "prob_a and prob_b must have an entry for each pair")
        chances = b.clip(b.sigmoid(-(decisions * b.const(prob_a) + b.const(prob_b))), 1e-7, 1 - 1e-7)
        return labels, ml.transform_scores(b, _couple_pairs(b, chances, count), post_transform)
    if count == 2:
        return labels, ml.score_both_classes(b, decisions, post_transform, is_probability=post_transform != "NONE")
    return labels, ml.transform_scores(b, decisions, post_transform)


def _couple_pairs(b: Builder, chances: Value, count: int) -> Value:
    """Compute class probabilities from those of pairs, by the second method of Wu, Lin and Weng (2004).

    It minimises p'Qp one class at a time. Each sample stops where LIBSVM does, which is well short of the minimum.
    """
    pairs, rows = chances.length(1), b.dim(chances, 0)
    source = np.full((count, count), 2 * pairs)
    source[np.triu_indices(count, 1)] = np.arange(pairs)
    source.T[np.triu_indices(count, 1)] = pairs + np.arange(pairs)
    both = b.concat([chances, 1 - chances, b.fill([rows, 1], 0.0)], 1)
    beats, beaten = (b.gather(both, b.const(order), 1) for order in (source, source.T))
    diagonal, identity = b.reduce("sum", b.square(beaten), 2), b.const(np.eye(count), FLOAT32)
    q = b.unsqueeze(diagonal, 2) * identity - beats * beaten

    def find_residuals(b: Builder, p: Value) -> Value:
        products = b.reduce("sum", q * b.unsqueeze(p, 1), 2)
        return b.reduce("sum", p * products, 1, keep=True) - products

    def update(b: Builder, index: Value, p: Value) -> Value:
        change = find_residuals(b, p) / diagonal * b.gather(identity, index)
        return b.assume((p + change) / (b.reduce("sum", change, 1, keep=True) + 1), shape=p.shape)

    def sweep(b: Builder, _: Value, carried: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        (p,) = carried
        errors = b.reduce("max", b.abs(find_residuals(b, p)), 1, keep=True)
        unsettled = errors >= 0.005 / count
        improved = iterate_value(b, count, p, update)
        again = b.reduce("sum", b.cast(unsettled, FLOAT32)) > 0
        return again, [b.assume(b.where(unsettled, improved, p), shape=p.shape)], []

    result: Value = iterate(b, _COUPLING_SWEEPS, None, [b.fill([rows, count], 1 / count)], sweep)[0][0]
    return result
