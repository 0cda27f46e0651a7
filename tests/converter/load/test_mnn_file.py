"""Reading .mnn files."""

from itertools import pairwise

import pytest

from onnx2mnn import limits
from onnx2mnn.errors import BadFileError
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.net import Op, Subgraph
from onnx2mnn.schema.params import While
from onnx2mnn.schema.writer import to_bytes
from tests.converter.load.models import save, small_net


def test_a_model_and_its_weights_are_read(tmp_path):
    data = to_bytes(small_net())
    model = read_model(save(tmp_path, data, "m.mnn"))
    assert (model.nbytes, [op.name for op in model.net.ops]) == (len(data), ["x", "w", "y"])
    with pytest.raises(BadFileError, match=r"m\.mnn\.weight is missing"):
        model.external(0, 1)
    save(tmp_path, bytes(range(10)), "m.mnn.weight")
    assert model.external(7, 3).tolist() == [7, 8, 9]
    for offset, size, words in (7, 4, "too short"), (0, 2**62, "too short"), (-1, 2, "damaged"), (0, -1, "damaged"):
        with pytest.raises(BadFileError, match=words):
            model.external(offset, size)


def test_every_truncation_is_refused(tmp_path):
    data = to_bytes(small_net())
    for length in range(1, len(data), 7):
        with pytest.raises(BadFileError, match=r"truncated|text"):
            read_model(save(tmp_path, data[:length], "m.mnn"))


@pytest.mark.parametrize(
    ("part", "name", "value", "words"),
    [
        (lambda net: net, "ops", [], "no ops"),
        (lambda net: net, "output_names", ["\x1b"], r"no op gives its output '\\x1b'"),
        (lambda net: net.ops[2], "inputs", [3], "op 'y' uses a tensor"),
        (lambda net: net.ops[2], "outputs", [-1], "op 'y' uses a tensor"),
        (lambda net: net.subgraphs[0], "outputs", [2], "output of a subgraph"),
        (lambda net: net.subgraphs[0], "name", "then", "same name"),
        (lambda net: net.ops[2].main, "else_graph", "gone", "'gone' that it does not have"),
        (lambda net: net.subgraphs[1].ops[1].main, "body_graph", "then", "cycle"),
    ],
)
def test_faults_of_a_net(tmp_path, part, name, value, words):
    net = small_net()
    setattr(part(net), name, value)
    with pytest.raises(BadFileError, match=rf"m\.mnn: .*{words}"):
        read_model(save(tmp_path, to_bytes(net), "m.mnn"))


@pytest.mark.parametrize("order", [1, -1])
def test_deep_nesting_is_refused(tmp_path, order):
    net = small_net()
    names = ["body", *map(str, range(20 * limits.MAX_MNN_NESTING))]
    chain = [Subgraph(name=outer, ops=[Op(main=While(body_graph=inner))]) for inner, outer in pairwise(names)]
    net.subgraphs += chain[::order]
    with pytest.raises(BadFileError, match="nested more than"):
        read_model(save(tmp_path, to_bytes(net), "m.mnn"))
