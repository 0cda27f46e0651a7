"""The tree ensembles of ai.onnx.ml. Each sample walks each tree, and the votes are added in the order of the trees."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from onnx2mnn.runtime_ref.onnx.arrays import Array, check_size
from onnx2mnn.runtime_ref.onnx.ml_scores import labels_of, post_transformed, with_first_class
from onnx2mnn.runtime_ref.onnx.registry import ML, kernel

Votes = Callable[[list[float]], Iterator[tuple[int, float]]]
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


def _reals(attributes: dict[str, Any], name: str) -> list[float]:
    return list(np.ravel(attributes.get(f"{name}_as_tensor", attributes.get(name, ()))).tolist())


def _branching(attributes: dict[str, Any], modes: list[str], operands: list[Any]) -> Callable[[int, list[float]], bool]:
    features = attributes["nodes_featureids"]
    missing = {at for at, flag in enumerate(attributes.get("nodes_missing_value_tracks_true", ())) if flag}

    def is_true(node: int, sample: list[float]) -> bool:
        x = sample[features[node]]
        return _TESTS[modes[node]](x, operands[node]) or (math.isnan(x) and node in missing)

    return is_true


def _steps(count: int) -> Iterator[int]:
    yield from range(count + 1)
    raise ValueError("a tree has a cycle")


def _votes_by_id(attributes: dict[str, Any], prefix: str) -> tuple[Votes, int]:
    """The votes, and the number of trees."""
    trees, modes = attributes["nodes_treeids"], attributes["nodes_modes"]
    places = {key: at for at, key in enumerate(zip(trees, attributes["nodes_nodeids"]))}
    roots = [at for at, tree in enumerate(trees) if not at or tree != trees[at - 1]]
    is_true = _branching(attributes, modes, _reals(attributes, "nodes_values"))
    leaves = defaultdict(list)
    owners = zip(attributes[f"{prefix}_treeids"], attributes[f"{prefix}_nodeids"])
    for key, vote in zip(owners, zip(attributes[f"{prefix}_ids"], _reals(attributes, f"{prefix}_weights"))):
        leaves[places[key]].append(vote)

    def votes(sample: list[float]) -> Iterator[tuple[int, float]]:
        for node in roots:
            for _ in _steps(len(modes)):
                if modes[node] == "LEAF":
                    break
                side = "nodes_truenodeids" if is_true(node, sample) else "nodes_falsenodeids"
                node = places[trees[node], attributes[side][node]]
            yield from leaves[node]

    return votes, len(roots)


def _tally(x: Array, votes: Votes, trees: int, count: int, aggregate: str) -> tuple[Array, Array]:
    """The scores, and which of them got a vote."""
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
    scores, voted = _tally(x, *_votes_by_id(attributes, "target"), n_targets, aggregate_function)
    base = np.array(_reals(attributes, "base_values") or 0, scores.dtype)
    return post_transformed(scores + base * (voted | (n_targets == 1)), post_transform)


@kernel("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(x: Array, *, post_transform: str, **attributes: Any) -> tuple[Array, Array]:
    labels = labels_of(attributes)
    scores, voted = _tally(x, *_votes_by_id(attributes, "class"), len(labels), "SUM")
    base, ids = np.array(_reals(attributes, "base_values"), scores.dtype), set(attributes["class_ids"])
    if len(labels) != 2:
        scores = scores + base if len(base) else scores
        best = np.where(voted | bool(len(base)), scores, -np.inf).argmax(1)
        chosen = labels[best] if len(labels) > 1 else (scores[:, 0] > 0).astype(np.int64)
        return chosen, post_transformed(scores, post_transform)
    if len(ids) == 2 and len(base) == 2:
        scores = (scores[:, :1] + base[1]) * np.array([-1, 1], scores.dtype)
    elif 0 in ids and len(base):
        scores[:, 0] += base[0]
    if len(ids) == 2:
        second = (scores[:, 1] > 0).astype(np.int64)
        return labels[second] if labels.dtype == object else second, post_transformed(scores, post_transform)
    total = int(min(_reals(attributes, "class_weights")) >= 0)
    chosen = labels.take(scores[:, min(ids)] > total / 2)
    if ids == {0} and len(base) < 2:
        return chosen, with_first_class(scores[:, :1], post_transform, total)
    return chosen, post_transformed(scores, post_transform)


@kernel("TreeEnsemble", domain=ML)
def tree_ensemble(
    x: Array, *, tree_roots: list[int], n_targets: int, aggregate_function: int, post_transform: int, **attributes: Any
) -> Array:
    modes = [list(_TESTS)[mode] for mode in attributes["nodes_modes"].tolist()]
    members, weights = iter(_reals(attributes, "membership_values")), _reals(attributes, "leaf_weights")
    operands: list[Any] = _reals(attributes, "nodes_splits")
    for node in (at for at, mode in enumerate(modes) if mode == "BRANCH_MEMBER"):
        operands[node] = set()
        while not math.isnan(member := next(members, math.nan)):
            operands[node].add(member)
    is_true = _branching(attributes, modes, operands)

    def votes(sample: list[float]) -> Iterator[tuple[int, float]]:
        for node in tree_roots:
            for _ in _steps(len(modes)):
                side = "nodes_true" if is_true(node, sample) else "nodes_false"
                is_leaf, node = attributes[f"{side}leafs"][node], attributes[f"{side}nodeids"][node]
                if is_leaf:
                    break
            yield attributes["leaf_targetids"][node], weights[node]

    scores = _tally(x, votes, len(tree_roots), n_targets, list(_COMBINE)[aggregate_function])[0]
    return (post_transformed(scores, _TRANSFORMS[post_transform]) if post_transform else scores).astype(x.dtype)
