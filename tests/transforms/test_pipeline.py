"""A developer can print the IR, check it, switch parts of the pipeline off, and count the rewrites."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import onnx2mnn
from onnx2mnn.converter.cli import passes
from onnx2mnn.converter.convert import convert_model
from onnx2mnn.converter.load import load
from onnx2mnn.converter.runners.in_memory import materialize
from onnx2mnn.schema.file import read_model
from onnx2mnn.transforms.backend.plan import HALF, Plan, WeightFormat
from onnx2mnn.transforms.ir.printer import format_graph
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.pipeline import Pipeline, compile_graph, prepare_graph
from onnx2mnn.transforms.target import Target
from tests import ROOT
from tests.support import model_of, op_counts
from tests.test_docs import blocks

ARCHITECTURE = ROOT / "docs" / "architecture.md"
LAYER = "g (float[1,16,4,4] x) => (y) { [first] a = Conv(x, w) r = Relu(a) [second] y = Conv(r, v) }"
WEIGHTS = {"w": (16, 16, 1, 1), "v": (32, 16, 1, 1)}


def converted(tmp_path, pipeline, text=LAYER):
    model = model_of(text, weights=WEIGHTS)
    return read_model(convert_model(model, tmp_path / "model.mnn", Options(), pipeline=pipeline).path).net


def test_the_listing_in_the_manual_is_true(tmp_path):
    (text,) = (block for kind, block in blocks(ARCHITECTURE) if kind == "onnx")
    listings = [block for kind, block in blocks(ARCHITECTURE) if kind == "ir"]
    onnx.save(model_of(text), tmp_path / "model.onnx")
    flags = [f"--print-after={listing.split()[2]}" for listing in listings]
    result = CliRunner().invoke(passes.main, [str(tmp_path / "model.onnx"), str(tmp_path / "model.mnn"), *flags])
    assert len(listings) >= 4 and result.output.startswith("\n".join(listings)), result.output


@pytest.mark.parametrize(("disabled", "count"), [((), 1), (["fuse"], 0), (["activation-after-convolution"], 0)])
def test_a_pass_or_a_rewrite_is_counted_and_can_be_switched_off(disabled, count, tmp_path):
    pipeline = Pipeline(frozenset(disabled))
    assert op_counts(converted(tmp_path, pipeline))["ReLU"] == 1 - count
    assert pipeline.fired["activation-after-convolution"] == count


def test_subgraphs_are_printed_under_their_op(tmp_path):
    text = """g (bool c, float[N] x) => (y) { [choice] y = If(c) <
        then_branch = t () => (p) { [minus] p = Neg(x) }, else_branch = e () => (q) { q = Identity(x) }> }"""
    shown = {}
    converted(tmp_path, Pipeline(after=lambda name, graph: shown.setdefault(name, format_graph(graph))), text)
    assert shown["lower"].splitlines()[2:] == [
        "%2: float32[?0] = If(%0)  # choice",
        "    %3: float32[?0] = Neg(%1)  # minus",
        "    return %3",
        "    return %1",
        "return %2",
    ]


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda graph: graph.ops.reverse(), "used before it is defined"),
        (lambda graph: graph.ops.pop(), "an output of a graph is not defined"),
        (lambda graph: graph.ops.append(graph.ops[-1]), "another producer"),
        (lambda graph: setattr(graph.outputs[0], "shape", (1, 31, 4, 4)), "its operands give"),
    ],
)
def test_the_checker_names_the_pass_that_broke_the_graph(damage, fault, tmp_path):
    pipeline = Pipeline(after=lambda name, graph: name == "fuse" and damage(graph))
    with pytest.raises(onnx2mnn.InternalError, match=f"after the pass fuse: .*{fault}"):
        converted(tmp_path, pipeline)


def test_the_writer_follows_a_plan_that_differs_by_node(tmp_path):
    plan = Plan(weights=HALF, weights_by_node={"second": WeightFormat(4)})
    with load(model_of(LAYER, weights=WEIGHTS)) as model:
        net = materialize(compile_graph(prepare_graph(model, Options()), Target(), plan).net)
    assert {op.name: len(op.main.coded.buffer) for op in net.ops if op.type == "Convolution"} == {
        "first": 16 * 16 * np.dtype(np.float16).itemsize,
        "second": 32 * 16 // 2 + 26,  # 4-bit codes after their header and codebook
    }


def test_a_misspelt_op_or_field_is_a_type_error(tmp_path):
    pytest.importorskip("mypy", reason="mypy comes with the lint extra")
    (tmp_path / "misspelt.py").write_text(
        "from onnx2mnn.transforms.ir import Value, ops\n"
        "def matches(y: Value) -> None:\n"
        "    match y:\n"
        "        case Value(ops.Mull()): pass\n"
        "        case Value(ops.Relu(slop=0)): pass\n"
        "        case Value(ops.Conv() as conv): conv.stride\n"
        "    y.prim.axis\n"
        "    ops.Softmax(axes=1)\n"
    )
    command = [sys.executable, "-m", "mypy", str(tmp_path / "misspelt.py")]
    report = subprocess.run(command, cwd=ARCHITECTURE.parents[1], capture_output=True, text=True).stdout
    assert [line for line in range(1, 9) if f"misspelt.py:{line}: error" in report] == [4, 5, 6, 7, 8]
