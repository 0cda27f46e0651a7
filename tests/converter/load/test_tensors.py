"""Tensors give the values that onnx gives, whole or in parts, and stay out of memory until then."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx2mnn.converter.load import load, sources, stored
from onnx2mnn.schema.lazy import cut
from tests.converter.load.models import assert_refused, external, holding, noise, parse, save, sparse, weights_of

NUMERIC = sorted(set(helper.get_all_tensor_dtypes()) - {TensorProto.STRING})


def sample(data_type, shape):
    return np.random.default_rng(0).choice([1, 2, 4], shape).astype(helper.tensor_dtype_to_np_dtype(data_type))


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.fixture
def reads(monkeypatch):
    """The length of every read from a file."""
    lengths, original = [], sources.SourceFile.read_into

    def read_into(self, buffer, offsets, length):
        lengths.extend([length] * len(offsets))
        original(self, buffer, offsets, length)

    monkeypatch.setattr(sources.SourceFile, "read_into", read_into)
    return lengths


@pytest.mark.parametrize("data_type", NUMERIC, ids=TensorProto.DataType.Name)
def test_every_type_in_every_storage(tmp_path, data_type):
    arrays = [sample(data_type, shape) for shape in [(), (0, 3), (3,), (7, 53, 47)]]
    typed = [helper.make_tensor(f"t{i}", data_type, array.shape, array.ravel()) for i, array in enumerate(arrays)]
    original = holding(*arrays, *typed)
    for source in save(tmp_path, original), original:
        with load(source) as model:
            for ours, theirs in zip(model.proto.graph.initializer, original.graph.initializer, strict=True):
                lazy, expected = model.tensor(ours), numpy_helper.to_array(theirs)
                assert_same(lazy.read(), expected)
                for axis, length in enumerate(expected.shape):
                    assert_same(
                        lazy.part(axis, length // 3, length // 2), cut(expected, axis, length // 3, length // 2)
                    )


def test_strings_are_objects():
    (strings,) = weights_of(holding(helper.make_tensor("w", TensorProto.STRING, [2], [b"cat", b"\xff"])))
    assert strings.dtype == object and strings.tolist() == ["cat", r"\xff"]


@pytest.mark.parametrize("data_type", [TensorProto.FLOAT, TensorProto.INT4, TensorProto.FLOAT6E2M3])
@pytest.mark.parametrize("call_bytes", [0, 1 << 30], ids=["row by row", "in chunks"])
def test_windows_along_any_axis(tmp_path, monkeypatch, data_type, call_bytes):
    for name, value in {"_CALL_BYTES": call_bytes, "_BAND_BYTES": 3000, "_CHUNK_BYTES": 700}.items():
        monkeypatch.setattr(stored, name, value)
    array = sample(data_type, (11, 29, 37))
    with load(save(tmp_path, holding(array))) as model:
        lazy = model.tensor(model.proto.graph.initializer[0])
        for axis, length in enumerate(array.shape):
            for start in *range(0, length, 2), *range(length, 0, -3):
                stop = min(start + 2, length)
                assert_same(lazy.part(axis, start, stop), cut(array, axis, start, stop))
        assert_same(lazy.reshape([319, 37]).transpose([1, 0]).part(0, 3, 9), array.reshape(319, 37).T[3:9])


def test_a_transposition_takes_few_passes_however_small_the_windows(tmp_path, monkeypatch, reads):
    monkeypatch.setattr(stored, "_BAND_BYTES", 1)
    array = noise(300, 400)
    with load(save(tmp_path, holding(array))) as model:
        lazy = model.tensor(model.proto.graph.initializer[0])
        assert_same(np.hstack([lazy.part(1, start, start + 1) for start in range(400)]), array)
    assert sum(reads) < 9 * array.nbytes and len(reads) < 30


def test_large_tensors_stay_in_the_file_wherever_they_are(tmp_path, reads):
    model = parse("""g (bool c) => (float[N] y) {
        a = Constant <value = float[1] {0}> ()
        y = If (c) <then_branch = t () => (float[N] w) <float[1] w = {0}> {}, else_branch = e () => (float[N] z) {
            z = local.F () }> }
        <domain: "local", opset_import: ["": 17]> F () => (k) { k = Constant <value = float[1] {0}> () }""")

    def places(model):
        then, otherwise = (attribute.g for attribute in model.graph.node[1].attribute)
        inner = model.functions[0] if model.functions else otherwise
        return model.graph.node[0].attribute[0].t, then.initializer[0], inner.node[0].attribute[0].t

    arrays = noise(100_000), noise(100_000, seed=1).astype(np.float64), noise(100_000, seed=2)
    for tensor, array, raw in zip(places(model), arrays, (False, False, True)):
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.CopyFrom(helper.make_tensor("w", data_type, array.shape, array.tobytes() if raw else array, raw))
    with load(save(tmp_path, model)) as loaded:
        assert loaded.proto.ByteSize() < 1000 and sum(reads) < 60_000
        for lazy, whole, array in zip(places(loaded.proto), places(loaded.whole()), arrays):
            assert_same(loaded.tensor(lazy).read(), array)
            assert_same(numpy_helper.to_array(whole), array)


def test_the_callers_message_is_neither_modified_nor_copied():
    model = holding(noise(100, 100))
    model.graph.node[0].domain = "ai.onnx"
    before = model.SerializeToString()
    with load(model) as loaded:
        assert loaded.proto.ByteSize() < 1000 and loaded.nbytes > 40_000
        assert (loaded.path, loaded.files) == (None, [])
        assert loaded.whole().graph.initializer == model.graph.initializer
    assert model.SerializeToString() == before


def test_keys_are_equal_exactly_when_contents_are(tmp_path):
    array, near = noise(100, 100), noise(100, 100)
    near[25, 0] += 1  # between the samples
    save(tmp_path, array.tobytes(), "w.bin")
    tensors = array, near, array, near, external(array), array.view(np.int32), array.reshape(50, 200)
    with load(save(tmp_path, holding(*tensors))) as model:
        keys = [model.tensor(tensor).key for tensor in [*model.proto.graph.initializer] * 2]
    assert [keys.index(key) for key in keys] == [0, 1, 0, 1, 0, 5, 6] * 2


def test_finding_twins_is_linear_even_where_tensors_overlap(tmp_path, reads):
    array = np.zeros(100_000, np.float32)
    save(tmp_path, bytes(array.nbytes + 50), "w.bin")
    with load(save(tmp_path, holding(*(external(array, name=f"w{i}", offset=i) for i in range(50))))) as model:
        for tensor in model.proto.graph.initializer:
            model.tensor(tensor)
    assert sum(reads) < 4 * array.nbytes


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, "has 8 bytes"),
        ({"dims": [3], "raw_data": bytes(8000)}, "has 8,000 bytes"),
        ({"dims": [3], "float_data": [1]}, "has 1 values"),
        ({"dims": [3], "int32_data": [1, 2, 3]}, "has 0 values"),
        ({"dims": [-1, -2], "raw_data": bytes(8)}, "negative"),
        ({"dims": [2**62 + 2], "raw_data": bytes(8)}, "too many elements"),
        ({"dims": [0, 2**62, 2**62]}, "too many elements"),
        ({"dims": [1] * 65, "raw_data": bytes(4)}, "rank 65"),
        ({"data_type": 99}, "unknown element type"),
        ({"data_type": TensorProto.STRING, "raw_data": bytes(8)}, "raw data"),
        ({"segment": {"begin": 1}}, "segments"),
    ],
)
def test_a_tensor_whose_data_and_shape_disagree(tmp_path, fields, words):
    model = holding(TensorProto(**{"name": "fc.weight", "data_type": TensorProto.FLOAT, **fields}))
    for source in model, save(tmp_path, model):
        assert_refused(source, f"'fc.weight'.*{words}")


@pytest.mark.parametrize("find", [np.flatnonzero, np.argwhere])
@pytest.mark.parametrize("shape", [(3, 4), (90, 70)])
def test_sparse_tensors_become_dense(tmp_path, find, shape):
    dense = np.maximum(noise(*shape), 0)
    model = holding()
    model.graph.sparse_initializer.extend([sparse(dense, "w", find), sparse(dense * 0, "none", find)])
    model.graph.node.append(helper.make_node("Constant", [], ["k"], sparse_value=sparse(dense, "", find)))
    with load(save(tmp_path, model)) as loaded:
        (attribute,) = loaded.proto.graph.node[1].attribute
        assert attribute.name == "value" and not loaded.proto.graph.sparse_initializer
        for tensor, expected in zip([*loaded.proto.graph.initializer, attribute.t], [dense, dense * 0, dense]):
            assert_same(loaded.tensor(tensor).read(), expected)
            assert_same(loaded.tensor(tensor).part(1, 1, 3), expected[:, 1:3])


@pytest.mark.parametrize(
    ("indices", "dims", "words"),
    [([0, 4], [4], "outside"), ([1, 1], [4], "twice"), ([1], [4], "do not match"), ([0, 1], [10**5] * 2, "too large")],
)
def test_faults_of_sparse_tensors(indices, dims, words):
    model = holding()
    parts = numpy_helper.from_array(noise(2), "w"), numpy_helper.from_array(np.array(indices, np.int64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dims))
    assert_refused(model, words)
