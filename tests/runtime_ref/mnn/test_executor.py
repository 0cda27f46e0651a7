"""The executor's interface, half precision, and what it does with bad files."""

import weakref
from collections import UserDict

import numpy as np
import pytest

from onnx2mnn.errors import CannotVerifyError, Onnx2MnnError, UsageError
from onnx2mnn.runtime_ref.mnn import MnnExecutor, RuntimeFault
from onnx2mnn.schema import params as p
from onnx2mnn.schema.enums import BinaryKind, DataType, UnaryKind
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.net import Extra
from onnx2mnn.transforms.pipeline import pause_collector
from tests.runtime_ref.mnn.harness import Graph, check_fault, noise


def test_inputs_are_described_and_narrowed():
    graph = Graph()
    names = [
        graph.op("Input", p.Input(dims=[-1], dtype=dtype)) for dtype in (DataType.INT32, DataType.FLOAT, DataType.BOOL)
    ]
    executor = graph.executor()
    assert executor.inputs == [(name, (-1,), dtype) for name, dtype in zip(names, ["int32", "float32", "float32"])]
    assert executor.outputs == names
    results = executor.run(dict(zip(names, [np.int64([2**63 - 1, -5]), np.float64([0.1]), np.array([True])])))
    assert [result.tolist() for result in results.values()] == [[2**31 - 1, -5], [np.float32(0.1)], [1]]
    with pytest.raises(UsageError, match=names[0]):
        executor.run({})


def test_only_needed_ops_run_and_any_tensor_can_be_asked_for():
    graph = Graph()
    first = graph.unary(UnaryKind.NEG, noise(3))
    last = graph.op("Svd", None, first)
    executor = graph.executor(last)
    assert np.array_equal(executor.run(graph.feeds, [first])[first], -noise(3))
    with pytest.raises(CannotVerifyError, match=r"lacks Svd.*pip install MNN"):
        executor.run(graph.feeds)
    with pytest.raises(RuntimeFault, match="computes nothing"):
        executor.run(graph.feeds, ["nothing"])


def test_steps_are_lazy_and_values_are_freed():
    graph = Graph()
    late, x = graph.const(2.0), graph.input(noise(3))
    for _ in range(3):
        x = graph.unary(UnaryKind.NEG, x)
    y = graph.binary(BinaryKind.MUL, x, late)
    kinds, outputs = [], []
    for step in graph.executor(y).steps(graph.feeds):
        kinds.append(step.op.type)
        outputs.append(weakref.ref(*step.outputs.values()))
        assert len(step.inputs) == len(step.op.inputs)
        assert step.op.type != "BinaryOp" or [output() for output in outputs[1:3]] == [None, None]
    assert kinds == ["Input", "UnaryOp", "UnaryOp", "UnaryOp", "Const", "BinaryOp"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pause_collector()
def test_an_executor_frees_its_weights_without_the_cycle_collector(precision):
    graph, branch = Graph(), Graph("branch")
    graph.include(branch, branch.binary(BinaryKind.MUL, noise(3), [1.0, 2.0, 3.0]))
    aliases = [p.Names(), p.Names(names=[*branch.feeds, *branch.feeds])]
    table = p.If(then_graph="branch", else_graph="branch", input_aliases=aliases)
    y = graph.binary(BinaryKind.ADD, graph.op("If", table, np.array(1), noise(3)), [4.0, 5.0, 6.0])
    executor, cache = graph.executor(y, precision=precision), UserDict()
    executor.keep_weights(cache)
    executor.run(graph.feeds)
    kept = weakref.ref(cache)
    del executor, cache
    assert kept() is None


def test_half_precision_names_the_op_that_overflows():
    graph = Graph()
    square = graph.unary(UnaryKind.SQUARE, np.float32([300, 0.1]))
    root = graph.unary(UnaryKind.SQRT, square)
    whole = graph.binary(BinaryKind.ADD, np.array([100001]), 1)
    assert np.allclose(graph.run(root), [300, 0.1])
    steps = {step.op.name: step for step in graph.executor(root, whole, precision="fp16").steps(graph.feeds)}
    assert [name for name, step in steps.items() if step.overflowed] == [square]
    assert steps[root].outputs[root][0] == np.inf
    assert 0 < steps[square].rounding_error < 2**-11
    assert (steps[whole].outputs[whole].item(), steps[whole].rounding_error) == (100002, 0)


def test_half_precision_rounds_weights():
    graph = Graph()
    table = p.Conv(geometry=p.ConvGeometry(output_count=1), weight=np.float32([1e-9]), bias=np.float32([0]))
    y = graph.op("Convolution", table, np.full((1, 1, 1, 1), 6e4))
    *_, step = graph.executor(y, precision="fp16").steps(graph.feeds)
    assert (step.outputs[y].item(), step.rounding_error) == (0, 1)


def test_sizes_are_checked_before_allocating():
    check_fault("cannot hold", "Fill", None, np.array([2**30, 2**30]), 1.0)
    graph = Graph()
    with pytest.raises(CannotVerifyError, match="a tensor of more than"):
        graph.run(graph.op("Tile", None, noise(1), [2**31 - 1]))


def test_a_fault_carries_its_op_and_a_printable_name():
    graph = Graph()
    y = graph.binary(BinaryKind.REALDIV, np.array([1]), 0)
    graph.ops[-1].name = "evil\x1b[2J"
    with pytest.raises(RuntimeFault, match=r"evil\\x1b") as caught:
        graph.run(y)
    assert (caught.value.op.type, caught.value.exit_status) == ("BinaryOp", 1)


def test_damaged_files_give_only_our_errors(tmp_path, monkeypatch):
    monkeypatch.setattr("onnx2mnn.limits.MAX_EXECUTOR_TENSOR_BYTES", 1 << 20)
    graph = Graph()
    geometry = p.ConvGeometry(output_count=2, kernel_x=2, pads=[1, 1, 1, 1], stride_y=2)
    x = graph.op(
        "Convolution", p.Conv(geometry=geometry, weight=noise(8), bias=noise(2)), graph.convert(noise(1, 2, 4, 4))
    )
    x = graph.op("Pooling", p.Pool(kernel_x=2, kernel_y=2, stride_x=1, stride_y=1, pad_x=1), graph.quantised(x, 0.1))
    x = graph.op("Interp", p.Interp(resize_type=2), x, [1, 2, 5, 5])
    x = graph.op("Deconvolution", p.Conv(geometry=geometry, weight=noise(8), bias=noise(2)), x)
    x = graph.op(
        "Padding", p.Pad(), graph.op("Reshape", p.Reshape(), graph.convert(x, p.Layout.NCHW), [2, -1]), [0, 1, 1, 0]
    )
    y = graph.op("GatherV2", None, graph.op("Where", Extra(), x), [0])
    good, path, random, outcomes = graph.to_bytes([y]), tmp_path / "model.mnn", np.random.default_rng(0), set()
    for _ in range(1500):
        damaged = bytearray(good)
        damaged[random.integers(len(good))] = random.choice([0, 1, 2, 3, 127, 255])
        path.write_bytes(damaged)
        try:
            MnnExecutor(read_model(path)).run(graph.feeds)
        except Onnx2MnnError as error:
            outcomes.add(type(error))
    assert {RuntimeFault, CannotVerifyError} <= outcomes
