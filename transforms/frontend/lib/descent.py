"""Evaluates decision trees by sending every sample down every tree at once, one level at a time.

The graph has a few ops for each level of the deepest tree, however many trees there are, and its tables grow with the
number of nodes. Every branch is first rewritten to one test, `column >= threshold`, where a column is computed from
one feature. A NaN fails that test, so the child that missing values go to is always the first.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.frontend.lib.forest import EQ, GT, GTE, LEAF, LEQ, NEQ, Forest, round_to_float32
from onnx2mnn.transforms.frontend.lib.iteration import iterate_value
from onnx2mnn.transforms.ir import Builder, Refusal, Value, dims, require
from onnx2mnn.transforms.ir.dtypes import EXACT_IN_FLOAT, FLOAT32, INT64
from onnx2mnn.transforms.ir.offsets import assume_inside

_FACTORS = np.array([1, -1, 2**23, -(2**23), 0], np.float32)
"""What a feature is multiplied by: for lower and for upper limits, for denormal ones, and to fail every test."""
_NEVER = 4


class _Tests(NamedTuple):
    """Holds, for each of some nodes, the test `columns >= thresholds` and whether passing it means the true child."""

    columns: Array
    thresholds: Array
    passing_is_true: Array


def find_distinct_rows(rows: Array) -> tuple[Array, Array]:
    """Return the distinct rows of a matrix, and the position of each row among them."""
    rows = np.ascontiguousarray(rows)
    keys = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    _, first, positions = np.unique(keys, return_index=True, return_inverse=True)
    return rows[first], positions


def _build_comparisons(b: Builder, x: Value, forest: Forest, nodes: Array) -> tuple[Value, _Tests]:
    """Return the columns and tests of nodes that compare by order, and of leaves, which never pass."""
    modes, passing_is_true = forest.modes[nodes], ~forest.missing_is_true[nodes]
    is_upper = np.isin(modes, (GTE, GT)) != passing_is_true
    is_strict = np.isin(modes, (LEQ, GTE)) != passing_is_true
    exact = np.where(is_upper, -1, 1) * forest.thresholds[nodes]
    is_undefined = np.isnan(exact)  # every number goes to the false child
    exact = np.where(is_undefined, np.where(passing_is_true, np.inf, -np.inf), exact)
    is_strict = np.where(is_undefined, passing_is_true, is_strict)
    least = round_to_float32(exact)
    with np.errstate(over="ignore"):  # the least float32 that passes, so a double threshold divides them as it did
        least = np.where((least < exact) | (is_strict & (least == exact)), np.nextafter(least, np.inf), least)
    # Some processors take a denormal for 0, which would turn `x > 0` into `x >= 0`.
    is_denormal = (least != 0) & (np.abs(least) < np.finfo(np.float32).tiny)
    least[is_denormal] *= _FACTORS[2]
    kinds = is_upper + 2 * is_denormal
    never = (modes == LEAF) | (is_strict & (exact == np.inf))
    keys = np.where(never, _NEVER, forest.features[nodes] * len(_FACTORS) + kinds)
    keys, columns = np.unique(keys, return_inverse=True)
    values = b.gather(x, b.const(keys // len(_FACTORS)), 1) * b.const(_FACTORS[keys % len(_FACTORS)])
    return values, _Tests(columns, np.where(never, 1, least), passing_is_true)


def _build_memberships(b: Builder, x: Value, forest: Forest, nodes: Array) -> tuple[Value, _Tests]:
    """Return the columns and tests of nodes that test for equality.

    Each distinct set has a column that is 1 where it is passed.
    """
    sets = [forest.sets.get(node, forest.thresholds[node : node + 1]) for node in nodes.tolist()]
    members = np.full((len(sets), max(1, *map(len, sets))), np.nan)
    for row, items in zip(members, sets):
        row[: len(items)] = np.sort(items)
    members = np.where(round_to_float32(members) == members, members, np.nan)
    member_is_true = forest.modes[nodes] != NEQ
    missing_is_member = forest.missing_is_true[nodes] & member_is_true
    rows, columns = find_distinct_rows(np.column_stack([forest.features[nodes], missing_is_member, members]))

    picked = b.gather(x, b.const(rows[:, 0], INT64), 1)
    differs = b.not_equal(picked, b.const(rows[:, 2:].T[:, None], FLOAT32))
    passed = 1 - b.reduce("min", b.cast(differs, FLOAT32), 0)
    if rows[:, 1].any():
        passed = b.where(b.not_equal(picked, picked), b.const(rows[:, 1], FLOAT32), passed)
    return passed, _Tests(columns, np.ones(len(nodes)), member_is_true)


def _build_tests(b: Builder, x: Value, forest: Forest, nodes: Array) -> tuple[Value, _Tests]:
    by_equality = (forest.modes[nodes] >= EQ) & (forest.modes[nodes] != LEAF)
    values, tests = _build_comparisons(b, x, forest, nodes[~by_equality])
    if not by_equality.any():
        return values, tests
    more, others = _build_memberships(b, x, forest, nodes[by_equality])
    others = others._replace(columns=others.columns + values.length(1))
    order = np.argsort(np.argsort(by_equality, kind="stable"))
    return b.concat([values, more], 1), _Tests(*(np.concatenate(pair)[order] for pair in zip(tests, others)))


def descend(b: Builder, x: Value, forest: Forest, roots: Array, leaf_ids: Array) -> Value:
    """Return the entry of `leaf_ids` for the leaf that each sample reaches from `roots` [G, H], as [G, samples, H].

    The tables have a slot for each root, and two adjacent slots for the children of each branch. A slot holds its
    node's test and the first slot of its children. A leaf leads to its own slot, and has its id for a threshold.
    """
    levels = forest._replace(roots=roots.ravel()).group_by_level()
    reached = np.concatenate(levels)
    branches = reached[forest.modes[reached] != LEAF]
    features = forest.features[branches]
    valid = features.min(initial=0) >= 0 and features.max(initial=0) < min(dims.high(x.dims[1]), 2**31)
    require(valid, "a tree reads a feature that the input does not have")
    if leaf_ids.max() >= EXACT_IN_FLOAT:
        raise Refusal("limit", "the trees have more than 2^24 distinct leaves", "train fewer or smaller trees")
    b.needs_float32("the thresholds of decision trees")

    values, tests = _build_tests(b, x, forest, reached)
    place, first_child = np.zeros((2, len(forest.modes)), np.int64)
    place[reached] = np.arange(len(reached))
    first_child[branches] = roots.size + 2 * np.arange(len(branches))
    pairs = forest.children[branches]
    pairs = np.where(tests.passing_is_true[place[branches], None], pairs, pairs[:, ::-1])
    slots = np.concatenate([roots.ravel(), pairs.ravel()])
    is_leaf = forest.modes[slots] == LEAF
    thresholds = b.const(np.where(is_leaf, leaf_ids[slots] + 1, tests.thresholds[place[slots]]), FLOAT32)
    links, columns = np.where(is_leaf, np.arange(len(slots)), first_child[slots]), tests.columns[place[slots]]
    bits = values.length(1).bit_length()
    packed = len(slots) << bits < 2**31  # one table for both is smaller, and saves a gather at each level
    tables = [b.const(table, INT64) for table in ([links << bits | columns] if packed else [links, columns])]

    count, flat = b.dim(x, 0), b.flatten(values)
    sizes = [roots.shape[0], count, roots.shape[1]]
    starts = b.flatten(b.expand(b.unsqueeze(b.iota(count) * values.length(1), 1), sizes))

    def step(b: Builder, _: Value, at: Value) -> Value:
        at = assume_inside(b, at, len(slots))
        found = [b.gather(table, at) for table in tables]
        link, column = (found[0] >> bits, found[0] & (1 << bits) - 1) if packed else found
        passed = b.gather(flat, assume_inside(b, starts + column, b.dim(flat, 0))) >= b.gather(thresholds, at)
        return b.assume(link + b.cast(passed, INT64), shape=at.shape)

    at = b.flatten(b.expand(b.const(np.arange(roots.size).reshape(len(roots), 1, -1)), sizes))
    if len(levels) > 1:
        at = iterate_value(b, len(levels) - 1, at, step)
    ids = b.cast(b.gather(thresholds, assume_inside(b, at, len(slots))), INT64) - 1
    return b.reshape(assume_inside(b, ids, int(leaf_ids.max()) + 1), sizes)
