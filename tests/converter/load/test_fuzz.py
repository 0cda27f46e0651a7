"""Each damaged input is read or is refused with our own error. A failure names the seed that repeats it."""

import random
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx2mnn.converter.load import list_model_files, load
from onnx2mnn.errors import BadFileError
from onnx2mnn.onnx_graphs import all_graphs
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.metadata import Metadata, Port, metadata_of, pack
from onnx2mnn.schema.writer import to_bytes
from tests.converter.load.models import external, function, holding, parse, save, small_net, sparse
from tests.converter.load.mutations import RUNS, mutate_bytes, mutate_message

W = np.zeros((30, 40), np.float32)


def inline_models():
    weights = holding(W, W[0].astype(np.int64), helper.make_tensor("w", TensorProto.FLOAT, W.shape, W.ravel()))
    weights.graph.initializer.append(helper.make_tensor("s", TensorProto.STRING, [1], [b"text"]))
    weights.graph.initializer.append(helper.make_tensor("i", TensorProto.INT4, [3], [1, 2, 3]))
    weights.graph.sparse_initializer.append(sparse(np.eye(3, 500, dtype=np.float32), "p", np.argwhere))
    nested = parse(
        """g (bool c, float[2] x) => (float[2] y) { y = local.F <k = 2.0> (c, a) a = local.G (x) }"""
        + function("""F <k> (c, x) => (y) { y = If (c) <
            then_branch = t () => (float[2] t) { t = local.G <k: float = @k> (x) },
            else_branch = e () => (float[2] e) { e = Constant <value = float[1] {0}> () }> }""")
        + function("G <k: float = 0.5> (x) => (y) { y = Elu <alpha: float = @k> (x) }", 16)
    )
    nested.functions[0].node[0].attribute[1].g.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(W))
    old = """g (float[2,3] x) => (float[3,4] y) <float[3] w = {1, 2, 3}> {
        a = Add <broadcast = 1, axis = 1> (x, w) b = PRelu (a, w) c = Concat <axis = 1> (a, b) d = Dropout (c)
        y = Reshape <shape = [3, 4]> (d) }"""
    return [weights, nested, parse(old, 2, 3), parse(old, 6, 3)]


def read_onnx(path):
    files = list_model_files(path)
    with load(path) as model:
        assert model.files == files and all(file.parent == path.parent for file in files)
        for graph in all_graphs(model.proto.graph):
            attributes = [attribute for node in graph.node for attribute in node.attribute]
            for tensor in *graph.initializer, *(a.t for a in attributes if a.type == onnx.AttributeProto.TENSOR):
                lazy = model.tensor(tensor)
                if lazy.nbytes < 1 << 20:
                    assert lazy.read().shape == tuple(tensor.dims)
                if len(lazy.shape) > 1 and lazy.size:
                    assert lazy.part(1, 0, 1).dtype == lazy.dtype


def read_mnn(path):
    metadata_of(read_model(path).net)


def fuzz(folder, mutate, read):
    outcomes = Counter()
    for seed in range(RUNS):
        path = save(folder, mutate(random.Random(seed)))
        try:
            read(path)
            outcomes["read"] += 1
        except BadFileError as error:
            assert str(error).isprintable(), f"seed {seed}"
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(outcomes["read"], outcomes["refused"]) >= RUNS // 20, "the mutations are too mild or too harsh"


def mutator(models, wire):
    if wire:
        return lambda rng: mutate_bytes(rng, rng.choice(models).SerializeToString())
    return lambda rng: mutate_message(rng, rng.choice(models))


@pytest.mark.parametrize("wire", [True, False], ids=["bytes", "fields"])
def test_the_onnx_reader(tmp_path, wire):
    fuzz(tmp_path, mutator(inline_models(), wire), read_onnx)


@pytest.mark.parametrize("wire", [True, False], ids=["bytes", "fields"])
def test_the_external_data_reader(tmp_path, wire):
    for folder in tmp_path, tmp_path / "m":
        save(folder, bytes(8000), "w.bin")
    (tmp_path / "m/sub").mkdir()
    model = holding(external(W, offset=8, length=W.nbytes), external(W[0], name="v", offset=7000))
    fuzz(tmp_path / "m", mutator([model], wire), read_onnx)


def test_the_mnn_reader(tmp_path):
    net = small_net()
    net.extra_info = pack(Metadata("1", {}, [Port("x", 1, [2])], [Port("y", 1, None)], []), {}, "3.6.1")
    data = to_bytes(net)
    fuzz(tmp_path, lambda rng: mutate_bytes(rng, data), read_mnn)
