"""Converts the tree ensembles of ai.onnx.ml: random forests and boosted trees."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

from onnx2mnn import limits
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.frontend.lib import forest as trees
from onnx2mnn.transforms.frontend.lib import ml
from onnx2mnn.transforms.frontend.lib.descent import descend, find_distinct_rows
from onnx2mnn.transforms.frontend.lib.forest import LEAF, Forest
from onnx2mnn.transforms.frontend.lib.ml import Classes, ml_rule
from onnx2mnn.transforms.frontend.lowering import NodeInfo
from onnx2mnn.transforms.ir import Builder, Refusal, Value, require, require_supported
from onnx2mnn.transforms.ir.dtypes import FLOAT32, FLOAT64

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""The ways to combine votes, in the order in which TreeEnsemble numbers them."""
_FOR_TWO_CLASSES = "give every leaf one weight, for the first class, and at most one base value"


class _TreeScores(NamedTuple):
    """Holds the scores, and where any tree voted, as [samples, targets].

    `voted` is None where each target gets a vote from every sample.
    """

    scores: Value
    voted: Value | None

    def fill_unvoted(self, b: Builder, scores: Value, otherwise: float) -> Value:
        return scores if self.voted is None else b.where(self.voted, scores, otherwise)


def _find_target_ranges(forest: Forest) -> tuple[Array, Array]:
    """Return, for each tree, the least and the greatest target that its leaves vote for.

    A leaf with no vote counts as -1.
    """
    least, most = np.full(len(forest.modes), 2**62), np.full(len(forest.modes), -1)
    np.minimum.at(least, forest.votes.leaves, forest.votes.targets)
    np.maximum.at(most, forest.votes.leaves, forest.votes.targets)
    least = np.minimum(least, most)
    for level in reversed(forest.group_by_level()):
        level = level[forest.modes[level] != LEAF]
        least[level], most[level] = least[forest.children[level]].min(1), most[forest.children[level]].max(1)
    return least[forest.roots], most[forest.roots]


def _group_by_target(forest: Forest, count: int) -> Array | None:
    """Return the roots as [rounds, targets], if each tree serves one target and each target has as many trees.

    Boosting makes such forests.
    """
    least, most = _find_target_ranges(forest)
    if not np.array_equal(least, most) or least.min() < 0 or count > len(least):
        return None
    rounds = np.bincount(least, minlength=count)
    return forest.roots[np.argsort(least, kind="stable")].reshape(count, -1).T if np.ptp(rounds) == 0 else None


def _aggregate(b: Builder, x: Value, forest: Forest, count: int, aggregate: str, in_order: bool = False) -> _TreeScores:
    """Evaluate the trees, and combine their votes.

    With `in_order` the trees are added one by one, so that rounding decides a tied vote as in ONNX Runtime.
    """
    require_supported("aggregate_function", aggregate, _AGGREGATES)
    leaves, targets, weights = forest.votes
    require(targets.min(initial=0) >= 0 and targets.max(initial=0) < count, "a leaf votes for an unknown target")
    roots, width = _group_by_target(forest, count), 1
    if roots is None:
        roots, width = forest.roots[:, None], count
    is_leaf = forest.modes == LEAF
    if int(is_leaf.sum()) * width * 8 > limits.MAX_DENSIFIED_BYTES:
        raise Refusal("limit", "its leaves and targets make too large a table", "train fewer or smaller trees")

    extremes = {"MIN": (np.minimum, weights.max(initial=0)), "MAX": (np.maximum, weights.min(initial=0))}
    combine, start = extremes.get(aggregate, (np.add, 0))
    table = np.full((is_leaf.sum(), width), start, np.float32)
    voted, cells = np.zeros(table.shape, bool), ((np.cumsum(is_leaf) - 1)[leaves], targets % width)
    combine.at(table, cells, weights.astype(np.float32))
    voted[cells] = True
    rows, positions = find_distinct_rows(table if voted.all() else np.hstack([table, voted]))
    leaf_ids = np.zeros(len(is_leaf), np.int64)
    leaf_ids[is_leaf] = positions

    if x.dtype == FLOAT64 and any(port.dtype == FLOAT64 for port in b.context.graph.inputs):
        forest = forest.adapt_to_float32()
    reached = descend(b, ml.as_samples(b, x), forest, roots, leaf_ids)

    def reduce_trees(name: Literal["sum", "min", "max"], table: Array) -> Value:
        found = b.reshape(b.gather(b.const(table), reached), [*b.dims(reached)[:2], count])
        return b.gather(b.cumsum(found, 0), -1) if in_order and name == "sum" else b.reduce(name, found, 0)

    scores = reduce_trees("min" if aggregate == "MIN" else "max" if aggregate == "MAX" else "sum", rows[:, :width])
    scores = scores / len(forest.roots) if aggregate == "AVERAGE" else scores
    return _TreeScores(scores, None if voted.all() else reduce_trees("max", rows[:, width:]) > 0)


def _regress(b: Builder, x: Value, forest: Forest, count: int | None, aggregate: str, base: Array) -> Value:
    require(count and count > 0, "n_targets must be positive")
    require(len(base) in (0, count), "base_values must have one entry for each target")
    totals = _aggregate(b, x, forest, count or 0, aggregate)
    offsets = b.const(base if len(base) else 0, FLOAT32)
    if count == 1:
        return totals.fill_unvoted(b, totals.scores, 0) + offsets
    return totals.fill_unvoted(b, totals.scores + offsets, 0)


@ml_rule("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    b: Builder, x: Value, *, n_targets: int | None, aggregate_function: str, post_transform: str, **attributes: Any
) -> Value:
    forest, base = trees.read_by_ids(attributes, "target"), trees.read_numbers(attributes, "base_values")
    return ml.transform_scores(b, _regress(b, x, forest, n_targets, aggregate_function, base), post_transform)


@ml_rule("TreeEnsemble", 5)
def tree_ensemble(
    b: Builder, x: Value, *, n_targets: int | None, aggregate_function: int, post_transform: int, **attributes: Any
) -> Value:
    aggregate = dict(enumerate(_AGGREGATES)).get(aggregate_function, str(aggregate_function))
    scores = _regress(b, x, trees.read_by_positions(attributes), n_targets, aggregate, np.zeros(0))
    transform = dict(enumerate(ml.TRANSFORMS)).get(post_transform, str(post_transform))
    return b.cast(ml.transform_scores(b, scores, transform), x.dtype)


@ml_rule("TreeEnsembleClassifier", limits=ml.INTEGER_LABELS)
def tree_ensemble_classifier(
    b: Builder, x: Value, *, post_transform: str, node: NodeInfo, **attributes: Any
) -> tuple[Value | Refusal, Value]:
    classes = Classes(node, attributes.get("classlabels_int64s"), attributes.get("classlabels_strings"))
    forest, base = trees.read_by_ids(attributes, "class"), trees.read_numbers(attributes, "base_values")
    if classes.count == 2:
        return _classify_binary(b, x, forest, classes, base, post_transform)
    require(len(base) in (0, classes.count), "base_values must have one entry for each class")
    totals = _aggregate(b, x, forest, classes.count, "SUM")
    scores = totals.scores + b.const(base, FLOAT32) if len(base) else totals.scores
    if classes.count == 1:
        return ml.classify(b, scores, 0), ml.transform_scores(b, scores, post_transform)
    may_win_unvoted = not len(base) and forest.votes.weights.min(initial=1) <= 0
    best = b.argmax(totals.fill_unvoted(b, scores, -np.inf) if may_win_unvoted else scores, 1)
    return classes.look_up(b, best), ml.transform_scores(b, scores, post_transform)


def _classify_binary(
    b: Builder, x: Value, forest: Forest, classes: Classes, base: Array, transform: str
) -> tuple[Value | Refusal, Value]:
    """Return the labels and scores of two classes.

    Exporters give the leaves one weight, under the id 0: the probability or the margin of the second class.
    """
    ids = np.unique(forest.votes.targets).tolist()
    require(len(base) <= 2 and ids in ([0], [1], [0, 1]), "its class ids or base values do not fit two classes")
    if ids == [1]:
        forest = forest._replace(votes=forest.votes._replace(targets=forest.votes.targets - 1))
    is_probability = bool(forest.votes.weights.min() >= 0)
    totals = _aggregate(b, x, forest, len(ids), "SUM", in_order=is_probability)
    if (ids != [0] and totals.voted is not None) or (ids == [1] and len(base) == 2):
        cause = "ONNX Runtime and the standard disagree on what these votes for two classes mean"
        raise Refusal("attribute", cause, _FOR_TWO_CLASSES)
    first = b.take(totals.scores, 1, 0, 1)
    score = first + float(base[-1 if len(ids) == 2 else 0]) if len(base) and ids != [1] else first
    if len(ids) == 2:  # ONNX Runtime then ignores the labels, and with two base values the second class's votes
        pair = [-score, score] if len(base) == 2 else [score, b.take(totals.scores, 1, 1, 1)]
        best = ml.classify(b, pair[1], 0)
        labels = best if classes.integers else classes.look_up(b, best)
        return labels, ml.transform_scores(b, b.concat(pair, 1), transform)
    labels = classes.look_up(b, ml.classify(b, score, 0.5 if is_probability else 0))
    if ids == [0] and len(base) < 2:
        return labels, ml.score_both_classes(b, score, transform, is_probability)
    return labels, ml.transform_scores(b, b.pad(score, [(0, 0), (ids[0], 1 - ids[0])]), transform)
