"""However a conversion searches, it lowers the model once, and compiling leaves the lowered graph alone."""

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.converter.load import load
from onnx2mnn.schema.writer import to_bytes
from onnx2mnn.transforms.backend.plan import HALF, Plan, WeightFormat
from onnx2mnn.transforms.frontend.lowering import Lowering
from onnx2mnn.transforms.ir.printer import format_graph
from onnx2mnn.transforms.options import Options
from onnx2mnn.transforms.pipeline import compile_graph, prepare_graph
from onnx2mnn.transforms.target import GPUS, Target
from tests.converter.optimize.bit_widths.models import images, network
from tests.converter.optimize.half.models import SATURATED_GRU
from tests.support import model_of


@pytest.fixture
def walks(monkeypatch):
    """The list of nodes of each walk of the front end."""
    found, walk = [], Lowering.walk
    monkeypatch.setattr(
        Lowering, "walk", lambda self, b, nodes, *rest: found.append(nodes) or walk(self, b, nodes, *rest)
    )
    return found


def test_both_searches_and_the_page_lower_the_model_once(walks, tmp_path):
    options = {"max_error": 0.05, "target": "arm-fp16", "html": tmp_path / "page.html"}
    done = onnx2mnn.convert(network(), tmp_path / "m.mnn", inputs=images(16), **options)
    assert len(walks) == 1 and options["html"].exists() and "in simulated half precision" in str(done.notes)


def test_stepping_a_recurrent_layer_does_not_lower_it_again(walks, tmp_path):
    model, calls, _ = SATURATED_GRU.build()
    done = onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=calls, target="arm-fp16")
    assert len(walks) == 1 and "step by step" in str(done.notes)


def test_a_model_with_an_optional_input_is_lowered_once(walks):
    model = model_of("g (float[2] x, float k) => (y) { y = Mul(x, k) }", weights={"k": np.float32(2)})
    assert onnx2mnn.check(model).ok and len(walks) == 1


BRANCHING = """g (bool c, float[1,16,H,W] x) => (y) { a = Conv<strides=[2,2]>(x, w) p = MaxPool<kernel_shape=[3,3]>(a)
    y = If(c) <then_branch = t () => (m) { m = Conv(p, w) }, else_branch = e () => (n) { n = Round(p) }> }"""


def test_compiling_changes_nothing_and_gives_the_same_file_after_any_other_plan():
    with load(model_of(BRANCHING, weights={"w": (16, 16, 1, 1)})) as model:
        program = prepare_graph(model, Options())

        def state():
            values = [(x.id, x.uses, x.name, x.needs, x.facts, x.packed, x.replacement) for x in program.values]
            return format_graph(program.graph), values, list(program.notes), len(program.constants)

        before, first = state(), to_bytes(compile_graph(program, Target(), Plan()).net)
        others = [(Target(GPUS), Plan(weights=HALF)), (Target(precision="fp16"), Plan(weights=WeightFormat(4)))]
        assert first not in [to_bytes(compile_graph(program, *other).net) for other in others]
        assert state() == before and to_bytes(compile_graph(program, Target(), Plan()).net) == first
