"""Subgraphs, sequences, random ops and state, against the real runtime."""

import numpy as np
import pytest

from onnx2mnn import limits
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.schema import params as p
from onnx2mnn.schema.enums import BinaryKind, UnaryKind
from onnx2mnn.schema.net import Op
from tests.runtime_ref.mnn.harness import Graph, noise

SEQUENCE = {"dynamic_size": True, "identical_shapes": False}


@pytest.mark.parametrize("condition", [1, 0, -1])
def test_if(condition):
    graph, then, otherwise = Graph(), Graph("then"), Graph("else")
    graph.include(then, then.unary(UnaryKind.NEG, noise(2)))
    x = otherwise.input(noise(2))
    graph.include(otherwise, otherwise.op("Concat", p.Axis(), x, x))
    aliases = [p.Names(), p.Names(names=[*then.feeds, x])]
    y = graph.op("If", p.If(then_graph="then", else_graph="else", input_aliases=aliases), np.array(condition), noise(2))
    assert graph.check(y)[0].size == (2 if condition > 0 else 4)


def doubling(trips, scans=True):
    """A loop that doubles a number while it is under 100, and scans it and the iteration number."""
    graph, body = Graph(), Graph("body")
    number, _, x = (body.input(np.array(value)) for value in (0, 1, 1.0))
    doubled = body.binary(BinaryKind.ADD, x, x)
    scanned = [body.unary(UnaryKind.NEG, doubled), number, body.op("Identity", None, number)] * scans
    graph.include(body, body.binary(BinaryKind.GREATER, 100.0, doubled), doubled, *scanned)
    names = graph.op("While", p.While(body_graph="body"), np.array(trips), 1, np.array(3.0), outputs=1 + len(scanned))
    return graph, names if scans else [names]


@pytest.mark.parametrize(("trips", "done"), [(2, 2), (2**31 - 1, 6)])
def test_while(trips, done):
    graph, names = doubling(trips)
    final, _, direct, copied = graph.check(*names)
    assert (final, direct.tolist(), copied.tolist()) == (3 * 2**done, [done - 1] * done, list(range(done)))


def test_no_iterations():
    graph, names = doubling(0, scans=False)
    assert graph.check(*names) == [3]
    graph, names = doubling(0)
    graph.check_fault(names[0], "no iterations")


def test_loops_are_bounded(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOOP_ITERATIONS", 5)
    graph, names = doubling(99)
    with pytest.raises(CannotVerifyError, match="more than 5 loop iterations"):
        graph.run(*names)


def test_observe_sees_every_iteration_and_its_errors_pass_through():
    graph, names = doubling(3)
    seen = []
    graph.executor(*names).run(graph.feeds, observe=lambda name, op, tensor, array: seen.append((name, op.type, array)))
    assert [array for name, kind, array in seen if (name, kind) == ("body", "UnaryOp")] == [-6, -12, -24]
    assert [name for name, kind, _ in seen if kind == "While"] == [""] * 4
    with pytest.raises(ZeroDivisionError):
        graph.executor(*names).run(graph.feeds, observe=lambda name, *_: 1 / (not name))


def test_a_subgraph_must_be_listed_before_its_user():
    graph, outer, inner = Graph(), Graph("outer"), Graph("inner")
    graph.include(outer, outer.op("If", p.If(then_graph="inner", else_graph="inner"), 1))
    graph.include(inner, inner.const(1.0))
    graph.check_fault(graph.op("If", p.If(then_graph="outer", else_graph="outer"), 1), "not listed before")


def test_sequences():
    graph, table = Graph(), p.TensorArray(**SEQUENCE)
    _, flow = graph.op("TensorArray", table, 0, outputs=2)
    for position, length in (0, 2), (1, 3), (0, 1), (-1, 4):
        flow = graph.op("TensorArrayInsert", table, flow, position, noise(length, 2), flow)
    flow = graph.op("TensorArrayErase", table, flow, 1, flow)
    flow = graph.op("TensorArrayWrite", table, flow, 3, noise(5, 2), flow)
    size, second = graph.op("TensorArraySize", table, flow, flow), graph.op("TensorArrayRead", table, flow, 1, flow)
    results = graph.check(size, second, graph.op("TensorArrayConcat", table, flow, flow))
    assert [result.shape for result in results] == [(1,), (4, 2), (13, 2)]


def test_inserting_before_the_end_needs_the_flow_as_handle():
    graph, table = Graph(), p.TensorArray(**SEQUENCE)
    handle, flow = graph.op("TensorArray", table, 0, outputs=2)
    flow = graph.op("TensorArrayInsert", table, handle, 0, noise(2), flow)
    graph.check_fault(graph.op("TensorArrayInsert", table, handle, 0, noise(3), flow), "outdated handle")


@pytest.mark.parametrize("lengths", [[2], [1, 4]])
def test_split_to_a_sequence(lengths):
    graph, table = Graph(), p.TensorArray(**SEQUENCE, axis=1)
    handle, flow = graph.op("TensorArray", table, 0, outputs=2)
    flow = graph.op("TensorArraySplit", table, handle, noise(2, 5), lengths, flow)
    graph.check(graph.op("TensorArrayRead", table, flow, 1, flow), graph.op("TensorArrayConcat", table, flow, flow))


def test_sequence_scatter_and_gather():
    graph, table = Graph(), p.TensorArray(identical_shapes=True, element_shape=[2])
    handle, flow = graph.op("TensorArray", table, 3, outputs=2)
    flow = graph.op("TensorArrayScatter", table, handle, [0, 1, 2], noise(3, 2), flow)
    graph.check(graph.op("TensorArrayGather", table, handle, [0, 1, 2], flow))


@pytest.mark.parametrize("engine", [Graph.run, Graph.run_real])
@pytest.mark.parametrize("kind", ["RandomUniform", "RandomNormal"])
def test_random_ops_share_two_streams(kind, engine):
    graph = Graph()
    requests = [(0, 20000), (0, 7), (1, 20000), (2, 20000)]
    names = [graph.op(kind, p.Random(seed=seed, low=1, high=3), np.array([size])) for seed, size in requests]
    unseeded, short, seeded, other_seed = engine(graph, *names)
    assert np.array_equal(unseeded[:7], short)
    assert np.array_equal(seeded, other_seed)
    assert abs(np.corrcoef(unseeded, seeded)[0, 1]) < 0.03
    expected = (2, 1 / np.sqrt(3)) if kind == "RandomUniform" else (1, 3)
    assert np.allclose((seeded.mean(), seeded.std()), expected, atol=0.08)


def test_the_executors_seed_picks_the_stream():
    graph = Graph()
    y = graph.op("RandomUniform", p.Random(), [9])
    assert np.array_equal(graph.run(y), graph.run(y))
    assert not np.array_equal(graph.run(y), graph.run(y, seed=1))


def test_an_op_that_writes_into_a_constant_counts_calls():
    graph = Graph()
    counter, one = graph.const([0]), graph.const([1])
    graph.ops.append(Op(type="BinaryOp", main=p.Binary(), inputs=[0, graph.tensors.index(one)], outputs=[0]))
    y = graph.binary(BinaryKind.ADD, counter, np.array([10]))
    executor = graph.executor(y)
    assert [executor.run(graph.feeds)[y].item() for _ in range(3)] == [11, 12, 13]
    assert graph.run_real(y, calls=3) == [13]
