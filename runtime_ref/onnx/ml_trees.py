"""These kernels compute the tree ensembles of ai.onnx.ml.

Each sample walks each tree, and the votes are added in the order of the trees.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size
from onnx2mnn.runtime_ref.onnx.ml_scores import apply_post_transform, expand_binary_score, read_labels
from onnx2mnn.runtime_ref.onnx.registry import ML, kernel

VoteFunction = Callable[[list[float]], Iterator[tuple[int, float]]]
"""From a sample to the target and weight of each vote that it gets."""

_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "BRANCH_LEQ": operator.le,
    "BRANCH_LT": operator.lt,
    "BRANCH_GTE": operator.ge,
    "BRANCH_GT": operator.gt,
    "BRANCH_EQ": operator.eq,
    "BRANCH_NEQ": operator.ne,
    "BRANCH_MEMBER": lambda x, members: x in members,
}
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {"AVERAGE": operator.add, "SUM": operator.add, "MIN": min, "MAX": max}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def _read_floats(attributes: dict[str, Any], name: str) -> list[float]:
    return list(np.ravel(attributes.get(f"{name}_as_tensor", attributes.get(name, ()))).tolist())


def _make_test(attributes: dict[str, Any], modes: list[str], operands: list[Any]) -> Callable[[int, list[float]], bool]:
    features = attributes["nodes_featureids"]
    missing = {at for at, flag in enumerate(attributes.get("nodes_missing_value_tracks_true", ())) if flag}

    def is_true(node: int, sample: list[float]) -> bool:
        x = sample[features[node]]
        return _TESTS[modes[node]](x, operands[node]) or (math.isnan(x) and node in missing)

    return is_true


def _limit_steps(count: int) -> Iterator[int]:
    yield from range(count + 1)
    raise ValueError("a tree has a cycle")


def _read_trees(attributes: dict[str, Any], prefix: str) -> tuple[VoteFunction, int]:
    """Return the function that gives a sample's votes, and the number of trees."""
    trees, modes = attributes["nodes_treeids"], attributes["nodes_modes"]
    places = {key: at for at, key in enumerate(zip(trees, attributes["nodes_nodeids"]))}
    roots = [at for at, tree in enumerate(trees) if not at or tree != trees[at - 1]]
    is_true = _make_test(attributes, modes, _read_floats(attributes, "nodes_values"))
    leaves = defaultdict(list)
    owners = zip(attributes[f"{prefix}_treeids"], attributes[f"{prefix}_nodeids"])
    for key, vote in zip(owners, zip(attributes[f"{prefix}_ids"], _read_floats(attributes, f"{prefix}_weights"))):
        leaves[places[key]].append(vote)

    def votes(sample: list[float]) -> Iterator[tuple[int, float]]:
        for node in roots:
            for _ in _limit_steps(len(modes)):
                if modes[node] == "LEAF":
                    break
                side = "nodes_truenodeids" if is_true(node, sample) else "nodes_falsenodeids"
                node = places[trees[node], attributes[side][node]]
            yield from leaves[node]

    return votes, len(roots)


def _tally(x: Array, votes: VoteFunction, trees: int, count: int, aggregate: str) -> tuple[Array, Array]:
    """Combine the votes into scores, and also return which of the scores got a vote."""
    x, combine = np.atleast_2d(x), _COMBINE[aggregate]
    real = np.float64 if x.dtype == np.float64 else np.float32
    check_size((len(x), count), real)
    scores, voted = np.zeros((len(x), count), real), np.zeros((len(x), count), bool)
    for row, seen, sample in zip(scores, voted, x.astype(real).tolist()):
        for target, weight in votes(sample):
            row[target] = combine(row[target], real(weight)) if seen[target] else weight
            seen[target] = True
    return scores / trees if aggregate == "AVERAGE" else scores, voted


@kernel("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(
    x: Array, *, n_targets: int, aggregate_function: str, post_transform: str, **attributes: Any
) -> Array:
    scores, voted = _tally(x, *_read_trees(attributes, "target"), n_targets, aggregate_function)
    base = np.array(_read_floats(attributes, "base_values") or 0, scores.dtype)
    return apply_post_transform(scores + base * (voted | (n_targets == 1)), post_transform)


@kernel("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(x: Array, *, post_transform: str, **attributes: Any) -> tuple[Array, Array]:
    labels = read_labels(attributes)
    scores, voted = _tally(x, *_read_trees(attributes, "class"), len(labels), "SUM")
    base, ids = np.array(_read_floats(attributes, "base_values"), scores.dtype), set(attributes["class_ids"])
    if len(labels) != 2:
        scores = scores + base if len(base) else scores
        best = np.where(voted | bool(len(base)), scores, -np.inf).argmax(1)
        chosen = labels[best] if len(labels) > 1 else (scores[:, 0] > 0).astype(np.int64)
        return chosen, apply_post_transform(scores, post_transform)
    if len(ids) == 2 and len(base) == 2:
        scores = (scores[:, :1] + base[1]) * np.array([-1, 1], scores.dtype)
    elif 0 in ids and len(base):
        scores[:, 0] += base[0]
    if len(ids) == 2:
        second = (scores[:, 1] > 0).astype(np.int64)
        return labels[second] if labels.dtype == object else second, apply_post_transform(scores, post_transform)
    total = int(min(_read_floats(attributes, "class_weights")) >= 0)
    chosen = labels.take(scores[:, min(ids)] > total / 2)
    if ids == {0} and len(base) < 2:
        return chosen, expand_binary_score(scores[:, :1], post_transform, total)
    return chosen, apply_post_transform(scores, post_transform)


@kernel("TreeEnsemble", domain=ML)
def tree_ensemble(
    x: Array, *, tree_roots: list[int], n_targets: int, aggregate_function: int, post_transform: int, **attributes: Any
) -> Array:
    modes = [list(_TESTS)[mode] for mode in attributes["nodes_modes"].tolist()]
    members, weights = iter(_read_floats(attributes, "membership_values")), _read_floats(attributes, "leaf_weights")
    operands: list[Any] = _read_floats(attributes, "nodes_splits")
    for node in (at for at, mode in enumerate(modes) if mode == "BRANCH_MEMBER"):
        operands[node] = set()
        while not math.isnan(member := next(members, math.nan)):
            operands[node].add(member)
    is_true = _make_test(attributes, modes, operands)

    def votes(sample: list[float]) -> Iterator[tuple[int, float]]:
        for node in tree_roots:
            for _ in _limit_steps(len(modes)):
                side = "nodes_true" if is_true(node, sample) else "nodes_false"
                is_leaf, node = attributes[f"{side}leafs"][node], attributes[f"{side}nodeids"][node]
                if is_leaf:
                    break
            yield attributes["leaf_targetids"][node], weights[node]

    scores = _tally(x, votes, len(tree_roots), n_targets, list(_COMBINE)[aggregate_function])[0]
    return (apply_post_transform(scores, _TRANSFORMS[post_transform]) if post_transform else scores).astype(x.dtype)
