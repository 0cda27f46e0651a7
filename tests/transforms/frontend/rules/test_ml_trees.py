"""Tree ensembles, against ONNX Runtime."""

from collections import defaultdict

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx2mnn import limits
from onnx2mnn.converter.convert import convert_model
from onnx2mnn.converter.load import load
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from onnx2mnn.transforms.options import Options
from tests.support import assert_close, assert_converts, assert_refused, op_counts, run_onnxruntime
from tests.transforms.frontend.rules.ml_models import TRANSFORMS, assert_ml, ml_model, normal

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
EDGES = np.array([-np.inf, -2, -1e-45, 0, 1e-45, 0.5, 3, np.finfo(np.float32).max, np.inf], np.float32)


def forest(prefix, votes, trees=5, depth=4, modes=MODES[:1], splits=(-1.0, -0.5, 0.0, 0.5, 1.0), stop=0.2):
    """Random trees over 4 features. `votes(rng, tree)` gives a leaf's weights by target."""
    rng, lists = np.random.default_rng(0), defaultdict(list)
    for tree in range(trees):
        depths = [0]
        for node, level in enumerate(depths):
            is_leaf = level == depth or rng.random() < stop
            children = [0, 0] if is_leaf else rng.permutation(2) + len(depths)
            depths += [] if is_leaf else [level + 1] * 2
            row = {"treeids": tree, "nodeids": node, "truenodeids": children[0], "falsenodeids": children[1]}
            row |= {"featureids": rng.integers(4), "missing_value_tracks_true": rng.integers(2)}
            row |= {"modes": "LEAF" if is_leaf else str(rng.choice(modes)), "values": float(rng.choice(splits))}
            for name, entry in row.items():
                lists[f"nodes_{name}"].append(entry)
            for target, weight in votes(rng, tree).items() if is_leaf else ():
                for name, entry in {"treeids": tree, "nodeids": node, "ids": target, "weights": weight}.items():
                    lists[f"{prefix}_{name}"].append(entry)
    return dict(lists)


def one(rng, tree):
    return {0: rng.normal()}


VOTES = {
    "every target": lambda rng, tree: dict(enumerate(rng.normal(size=3))),
    "a target for each tree": lambda rng, tree: {tree % 3: rng.normal()},
    "a target for each leaf": lambda rng, tree: {rng.integers(3): -rng.random()},
}


def drawn(values, dtype=np.float32):
    return np.random.default_rng(1).choice(np.array(values, dtype), (200, 4))


def stump(mode, threshold, missing=0, tree=0):
    """A tree on feature 0 that gives its own target 1 if its test is true."""
    nodes = {"treeids": [tree] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "modes": [mode, "LEAF", "LEAF"]}
    nodes |= {"values": [float(threshold), 0.0, 0.0], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    nodes |= {"missing_value_tracks_true": [missing, 0, 0]}
    votes = {"treeids": [tree] * 2, "nodeids": [1, 2], "ids": [tree] * 2, "weights": [1.0, 0.0]}
    return {f"nodes_{name}": x for name, x in nodes.items()} | {f"target_{name}": x for name, x in votes.items()}


def stumps(thresholds):
    """A target for each mode, threshold and way of missing values."""
    tests = [(mode, threshold, missing) for mode in MODES for threshold in thresholds for missing in (0, 1)]
    trees = [stump(*test, tree) for tree, test in enumerate(tests)]
    return {name: [x for tree in trees for x in tree[name]] for name in trees[0]} | {"n_targets": len(trees)}


def test_every_mode_at_every_edge():
    with np.errstate(over="ignore"):
        x = np.concatenate([EDGES, np.nextafter(EDGES, np.inf), np.nextafter(EDGES, -np.inf), [np.nan, -0.0]])
    assert_ml("TreeEnsembleRegressor", x.astype(np.float32)[:, None], **stumps([*EDGES, np.nan]))


def double_stumps(thresholds):
    attributes = stumps(thresholds)
    attributes["nodes_values_as_tensor"] = numpy_helper.from_array(np.array(attributes.pop("nodes_values")))
    return attributes


def test_a_double_threshold_between_two_floats_divides_them():
    near = np.array([0.1, -0.1, 0.7, 0.5, 0, 3e38], np.float32)
    x = np.concatenate([near, np.nextafter(near, np.inf), np.nextafter(near, -np.inf)])[:, None]
    model = ml_model("TreeEnsembleRegressor", x, **double_stumps([0.1, -0.1, 0.7, 0.5, 1e-60, 1e300, -1e300]))
    model.graph.node[0].input[0] = "wide"
    model.graph.node.insert(0, helper.make_node("Cast", ["x0"], ["wide"], to=TensorProto.DOUBLE))
    model.opset_import.append(helper.make_opsetid("", 21))
    assert_converts(model, {"x0": x})


def test_a_double_input_that_equals_a_decimal_threshold_still_does():
    decimals = [1.2, -1.2, 0.7, 3.14]
    assert_ml("TreeEnsembleRegressor", np.array([*decimals, 0, 9])[:, None], **double_stumps(decimals))


@pytest.mark.parametrize("threshold", [np.nextafter(1.2, 2), np.nextafter(1.2, 0), 1 + 1e-10, 1 - 1e-10])
def test_a_double_input_keeps_its_side_of_a_threshold_that_is_very_near(threshold):
    attributes = stump("BRANCH_LEQ", threshold)
    attributes["nodes_values_as_tensor"] = numpy_helper.from_array(np.array(attributes.pop("nodes_values")))
    assert_ml("TreeEnsembleRegressor", np.array([[1.2], [1.0]]), n_targets=1, **attributes)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("votes", VOTES)
def test_aggregates(aggregate, votes):
    attributes = forest("target", VOTES[votes], trees=6, modes=MODES)
    x = drawn([-1, -0.5, 0, 0.3, 1, np.nan])
    assert_ml(
        "TreeEnsembleRegressor", x, n_targets=3, aggregate_function=aggregate, base_values=[1.0, 2, 3], **attributes
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("count", [1, 3])
def test_post_transforms(transform, count):
    attributes = forest("target", lambda rng, tree: {rng.integers(count): rng.random() / 6})
    assert_ml("TreeEnsembleRegressor", normal(30, 4), n_targets=count, post_transform=transform, **attributes)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_features(dtype):
    attributes = forest("class", VOTES["every target"], modes=MODES)
    assert_ml("TreeEnsembleClassifier", drawn([-1, 0, 1], dtype), classlabels_int64s=[0, 1, 2], **attributes)


def test_no_samples_and_trees_that_are_only_a_leaf():
    for depth in 0, 3:
        model = ml_model("TreeEnsembleRegressor", normal(1, 4), n_targets=1, **forest("target", one, depth=depth))
        assert_converts(model, {"N": 2}, {"N": 0}, {"N": 5})


@pytest.mark.parametrize("base", [None, [0.3, -0.2, 0.1]])
@pytest.mark.parametrize("votes", VOTES)
def test_classes(votes, base):
    attributes = forest("class", VOTES[votes], trees=3) | {"classlabels_int64s": [7, -2, 4], "base_values": base}
    assert_ml("TreeEnsembleClassifier", normal(60, 4), post_transform="SOFTMAX", **attributes)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize("low", [0, -0.2])
@pytest.mark.parametrize(("ids", "bases"), [*(([0], n) for n in range(3)), ([1], 1), *(([0, 1], n) for n in range(3))])
def test_two_classes(ids, bases, low, transform):
    attributes = forest("class", lambda rng, tree: {i: rng.uniform(low, 0.2) for i in ids})
    attributes |= {"classlabels_int64s": [5, 9], "base_values": [0.03, -0.06][:bases] or None}
    assert_ml("TreeEnsembleClassifier", normal(40, 4), post_transform=transform, **attributes)


@pytest.mark.parametrize("trees", [10, 20, 30, 100])
def test_a_tied_vote_of_a_random_forest_falls_as_in_onnxruntime(trees):
    attributes = forest("class", lambda rng, tree: {0: rng.integers(2) / trees}, trees=trees)
    model = ml_model("TreeEnsembleClassifier", normal(1, 4), classlabels_int64s=[0, 1], **attributes)
    assert_converts(model, {"N": 101}, *[{"N": 1}] * 40)


def test_string_labels_are_refused_only_where_they_are_read():
    attributes = forest("class", VOTES["every target"]) | {"classlabels_strings": ["a", "b", "c"]}
    model = ml_model("TreeEnsembleClassifier", normal(1, 4), **attributes)
    assert_refused(model, "labels of node ml are strings", "integer labels", "--outputs")
    assert_converts(model, outputs=["scores"])


def with_sets(aggregate=1, dtype=np.float32):
    def tensor(values, dtype=dtype):
        return numpy_helper.from_array(np.array(values, dtype))

    nodes = {"modes": tensor([6, 0, 6, 3, 5], np.uint8), "splits": tensor([0, 1, 0, 2, 3])}
    nodes |= {"featureids": [0, 1, 2, 3, 0], "missing_value_tracks_true": [0, 1, 1, 0, 0]}
    nodes |= {"truenodeids": [1, 0, 2, 4, 4], "trueleafs": [0, 1, 1, 0, 1]}
    nodes |= {"falsenodeids": [2, 1, 3, 6, 5], "falseleafs": [0, 1, 1, 1, 1]}
    attributes = {f"nodes_{name}": x for name, x in nodes.items()} | {"aggregate_function": aggregate}
    attributes |= {"leaf_targetids": [0, 1, 0, 1, 0, 1, 0], "leaf_weights": tensor([1, 2, -3, 4, 5, -6, 7])}
    attributes |= {"membership_values": tensor([3, 1, 100, np.nan, 2, np.nan])}
    return attributes | {"version": 5, "n_targets": 2, "tree_roots": [0, 3]}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("aggregate", range(4))
def test_tree_ensemble_with_sets(aggregate, dtype):
    assert_ml("TreeEnsemble", drawn([0, 1, 2, 3, 100, np.nan], dtype), **with_sets(aggregate, dtype))


@pytest.mark.parametrize(("code", "swapped"), [(1, 2), (2, 1), (3, 3)])
def test_tree_ensemble_numbers_its_transforms_as_the_standard_does(code, swapped):
    """ONNX Runtime takes 1 for LOGISTIC and 2 for SOFTMAX."""
    feeds = {"x0": drawn([0, 1, 2, 3])}
    ours, theirs = (ml_model("TreeEnsemble", feeds["x0"], post_transform=n, **with_sets()) for n in (code, swapped))
    assert_close(OnnxExecutor(ours).run(feeds)["y"], run_onnxruntime(theirs, [feeds])[0]["y"])
    assert_converts(ours, feeds, onnxruntime_fails="it swaps the two codes" * (code != swapped))


def chain(length):
    """One tree that counts the integers from 0 that are below feature 0."""
    ids = np.arange(2 * length + 1)
    nodes = {"nodes_treeids": 0 * ids, "nodes_nodeids": ids, "nodes_featureids": 0 * ids, "nodes_values": ids / 2}
    nodes |= {"nodes_modes": ["BRANCH_LEQ", "LEAF"] * length + ["LEAF"], "n_targets": 1}
    nodes |= {"nodes_truenodeids": (ids + 1) % len(ids), "nodes_falsenodeids": (ids + 2) % len(ids)}
    leaves = np.append(ids[1::2], ids[-1])
    votes = {"treeids": 0 * leaves, "nodeids": leaves, "ids": 0 * leaves, "weights": leaves // 2 * 1.0}
    return nodes | {f"target_{name}": x for name, x in votes.items()}


def test_a_very_deep_tree_becomes_a_loop():
    net = assert_ml("TreeEnsembleRegressor", np.array([[-1], [70.5], [500]], np.float32), **chain(200))
    assert op_counts(net)["While"] == 1


def test_the_graph_does_not_grow_with_the_number_of_trees(tmp_path):
    results = []
    for trees in 3, 60:
        attributes = forest("target", one, trees, depth=6, stop=0)
        model = ml_model("TreeEnsembleRegressor", normal(1, 4), n_targets=1, **attributes)
        results.append(len(assert_converts(model).ops))
    assert results[0] == results[1]
    size = convert_model(model, tmp_path / "trees.mnn", Options()).path.stat().st_size
    assert size < 12 * len(attributes["nodes_modes"]) + 10_000


def test_many_trees_over_many_features():
    count = 33_000  # a slot's number and its column no longer fit one int32
    ids = np.arange(count)
    attributes = {name: x * count for name, x in stump("BRANCH_LT", 0).items()}
    attributes |= {"nodes_treeids": ids.repeat(3), "nodes_featureids": ids.repeat(3), "target_treeids": ids.repeat(2)}
    assert_ml("TreeEnsembleRegressor", normal(2, count), n_targets=1, rtol=0, atol=0, **attributes)


@pytest.mark.parametrize("option", [{"fp16": True}, {"weight_bits": 4}])
def test_smaller_weights_leave_the_trees_exact(option):
    attributes = forest("target", one, 50, depth=6, splits=normal(500), stop=0)
    model = ml_model("TreeEnsembleRegressor", normal(1, 4), n_targets=1, **attributes)
    assert_converts(model, {"x0": normal(125, 4)}, rtol=1e-5, atol=1e-5, **option)


def test_the_numbers_of_a_forest_do_not_count_towards_the_limit_on_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STRUCTURE_FIELDS", 3000)
    path = tmp_path / "forest.onnx"
    path.write_bytes(ml_model("TreeEnsembleRegressor", normal(1, 1), **chain(1000)).SerializeToString())
    with load(path) as model:
        assert max(len(attribute.ints) for attribute in model.proto.graph.node[0].attribute) == 2001


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "does not have"),
        ({"nodes_nodeids": [0, 1, 1]}, "one id"),
        ({"nodes_featureids": [4, 0, 0]}, "a feature"),
        ({"nodes_featureids": [0]}, "nodes_featureids must have 3"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "nodes_modes=BRANCH"),
        ({"target_ids": [0, 1]}, "unknown target"),
        ({"n_targets": 2**40}, "too large"),
        ({"aggregate_function": "MEDIAN"}, "MEDIAN"),
        ({"base_values": [1.0, 2.0]}, "base_values"),
    ],
)
def test_broken_trees_are_refused(change, words):
    attributes = stump("BRANCH_LEQ", 0) | {"n_targets": 1} | change
    assert_refused(ml_model("TreeEnsembleRegressor", normal(1, 4), **attributes), words)
