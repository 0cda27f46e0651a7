"""Reads and checks decision trees in either of the standard's two encodings, and holds them as arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import Value, require, unsupported

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)
"""The modes of a node. The branches are numbered as TreeEnsemble numbers them."""
_MODES = {f"BRANCH_{name}": mode for mode, name in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))} | {"LEAF": LEAF}


class LeafVotes(NamedTuple):
    """Holds one entry for each weight that a leaf gives to a target."""

    leaves: Array
    targets: Array
    weights: Array


class Forest(NamedTuple):
    """Holds decision trees as arrays.

    All but the last three fields have one entry for each node. A node may have several parents.
    """

    modes: Array
    features: Array
    thresholds: Array
    missing_is_true: Array
    children: Array
    """The node to go to if the test is false, and the one if it is true, as [nodes, 2]."""
    sets: dict[int, Array]
    """The members of each MEMBER node."""
    roots: Array
    votes: LeafVotes

    def group_by_level(self) -> list[Array]:
        """Group the nodes that the roots lead to by the length of the longest path to them."""
        branch = self.modes != LEAF
        parents = np.bincount(self.children[branch].ravel(), minlength=len(branch))
        level, depths = np.flatnonzero(parents == 0), np.full(len(branch), -len(branch))
        depths[self.roots] = 0
        while len(level):
            level = level[branch[level]]
            np.maximum.at(depths, self.children[level], depths[level, None] + 1)
            np.subtract.at(parents, self.children[level], 1)
            level = np.unique(self.children[level])
            level = level[parents[level] == 0]
        require(not parents.any(), "a tree has a cycle")
        order = np.argsort(depths, kind="stable")
        return np.split(order, np.searchsorted(depths[order], np.arange(depths.max() + 1)))[1:]

    def adapt_to_float32(self) -> Forest:
        """Adapt the forest to doubles that reach it as float32, where a threshold's float32 may stand for either side.

        A value that was equal to a short decimal threshold, such as 1.2, still is. So is one in an equality test.
        """
        nearest = round_to_float32(self.thresholds)
        decimals, single = nearest.astype(str).astype(np.float64), nearest.astype(np.float64)
        with np.errstate(invalid="ignore"):
            gaps = self.thresholds - decimals
            moved = np.where(np.abs(gaps) < 1e-15 * np.abs(decimals), single + 2 * gaps, self.thresholds)
        return self._replace(
            thresholds=np.where(self.modes >= EQ, single, moved),
            sets={node: round_to_float32(members) for node, members in self.sets.items()},
        )


def round_to_float32(numbers: Array) -> Array:
    """Return the nearest float32 values. Beyond their range, those are infinite."""
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


def read_numbers(attributes: Mapping[str, Any], name: str) -> Array:
    """Return the real numbers in a list or tensor attribute, or in its `_as_tensor` twin."""
    given = attributes.get(f"{name}_as_tensor", attributes.get(name, ()))
    return np.asarray(given.array() if isinstance(given, Value) else given, np.float64).ravel()


def _read_integers(attributes: Mapping[str, Any], count: int, *names: str) -> list[Array]:
    for name in names:
        require(len(attributes.get(name, ())) == count, f"{name} must have {count} entries")
    return [np.array(attributes.get(name, ()), np.int64) for name in names]


def _read_missing_flags(attributes: Mapping[str, Any], count: int) -> Array:
    flags = np.zeros(count, bool)
    given = attributes.get("nodes_missing_value_tracks_true", ())[:count]
    flags[: len(given)] = given
    return flags


def read_by_ids(attributes: Mapping[str, Any], prefix: str) -> Forest:
    """Read the trees of TreeEnsembleRegressor (`prefix` "target") or TreeEnsembleClassifier ("class")."""
    names = attributes.get("nodes_modes", ())
    if unknown := set(names) - _MODES.keys():
        raise unsupported("nodes_modes", min(unknown))
    modes, thresholds = np.array([_MODES[name] for name in names]), read_numbers(attributes, "nodes_values")
    require(len(modes) == len(thresholds) > 0, "it must have nodes, each with a mode and a value")
    fields = "treeids", "nodeids", "featureids", "falsenodeids", "truenodeids"
    trees, ids, features, *children = _read_integers(attributes, len(modes), *(f"nodes_{name}" for name in fields))
    keys = (trees << 32) + ids
    order = np.argsort(keys)
    require(np.diff(keys[order]).all(), "two nodes of a tree have one id")

    def find(trees: Array, ids: Array) -> Array:
        wanted = (trees << 32) + ids
        found: Array = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
        require(np.array_equal(keys[found], wanted), "it refers to a node that its tree does not have")
        return found

    weights = read_numbers(attributes, f"{prefix}_weights")
    lists = (f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids"))
    owners, places, targets = _read_integers(attributes, len(weights), *lists)
    leaves = find(owners, places)
    kept = modes[leaves] == LEAF  # old versions of onnxmltools also give weights to branches
    return Forest(
        modes,
        features,
        thresholds,
        _read_missing_flags(attributes, len(modes)),
        find(trees[:, None], np.where(modes == LEAF, ids, children).T),
        {},
        np.flatnonzero(np.diff(trees, prepend=trees[0] - 1)),
        LeafVotes(leaves[kept], targets[kept], weights[kept]),
    )


def read_by_positions(attributes: Mapping[str, Any]) -> Forest:
    """Read the trees of TreeEnsemble, which lists branches and leaves apart. Here the leaves follow the branches."""
    modes = read_numbers(attributes, "nodes_modes").astype(np.int64)
    thresholds = read_numbers(attributes, "nodes_splits")
    weights, count = read_numbers(attributes, "leaf_weights"), len(modes)
    require(count == len(thresholds) and np.isin(modes, range(LEAF)).all(), "a node lacks a known mode or a split")
    (targets,) = _read_integers(attributes, len(weights), "leaf_targetids")
    (features,) = _read_integers(attributes, count, "nodes_featureids")
    ids = np.stack(_read_integers(attributes, count, "nodes_falsenodeids", "nodes_truenodeids"), 1)
    is_leaf = np.stack(_read_integers(attributes, count, "nodes_falseleafs", "nodes_trueleafs"), 1) != 0
    roots = np.array(attributes["tree_roots"], np.int64)
    exists = ((ids >= 0) & (ids < np.where(is_leaf, len(weights), count))).all()
    require(exists and len(roots) and 0 <= roots.min() <= roots.max() < count, "it refers to a node that it lacks")

    members, owners = read_numbers(attributes, "membership_values"), np.flatnonzero(modes == MEMBER)
    ends = np.flatnonzero(np.isnan(members))
    sets = [part[~np.isnan(part)] for part in np.split(members, ends)]
    require(len(sets) >= len(owners), "membership_values has too few sets")

    def add_leaves(branches: Array, filling: int = 0) -> Array:
        return np.concatenate([branches, np.full((len(weights), *branches.shape[1:]), filling, branches.dtype)])

    return Forest(
        add_leaves(modes, LEAF),
        add_leaves(features),
        add_leaves(thresholds),
        _read_missing_flags(attributes, count + len(weights)),
        add_leaves(ids + is_leaf * count),
        dict(zip(owners.tolist(), sets)),
        roots,
        LeafVotes(count + np.arange(len(weights)), targets, weights),
    )
