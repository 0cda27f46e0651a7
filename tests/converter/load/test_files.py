"""Files that are not models, are damaged, or point where they must not."""

import gzip
import io
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import onnx
import pytest

from onnx2mnn import limits
from onnx2mnn.converter.load import list_model_files, load
from onnx2mnn.errors import BadFileError, UsageError
from onnx2mnn.schema.file import read_model
from onnx2mnn.schema.writer import to_bytes
from tests.converter.load.models import (
    assert_refused,
    external,
    field,
    holding,
    link,
    noise,
    save,
    small_net,
    weights_of,
)

W = noise(40, 50)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 8000\n"


def zipped(name):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(name, b"data")
    return data.getvalue()


OTHER_FORMATS = {
    "empty": b"",
    "Git LFS pointer": POINTER,
    "HTML": b"\n<!DOCTYPE html><html>404</html>",
    "XML": b'<?xml version="1.0"?><Error/>',
    "JSON": b'{"error": "Entry not found"}',
    "text that begins 'Entry not found'": b"Entry not found",
    "gzip": gzip.compress(b"model"),
    "zip archive": zipped("model.onnx"),
    "tar archive": tarfile.TarInfo("model.onnx").tobuf(),
    "npz": zipped("x.npy"),
    "PyTorch": zipped("archive/data.pkl"),
    "pickle": pickle.dumps({"a": 1}),
    "safetensors": struct.pack("<Q", 8) + b'{"w":{}}',
    "TFLite": struct.pack("<I4s4HiI", 16, b"TFL3", 6, 8, 4, 0, 8, 3),
    "ORT": struct.pack("<I4s4HiI", 16, b"ORTM", 6, 8, 4, 0, 8, 3),
    "GGUF": b"GGUF\x03\0\0\0",
    "HDF5": b"\x89HDF\r\n\x1a\n",
    "zeros": bytes(9000),
}


@pytest.mark.parametrize("reader", [load, read_model, list_model_files])
@pytest.mark.parametrize("what", OTHER_FORMATS)
def test_another_format_is_named(tmp_path, reader, what):
    with pytest.raises(BadFileError) as caught:
        reader(save(tmp_path, OTHER_FORMATS[what]))
    assert what in str(caught.value).split("model.onnx: ")[1]


def test_each_reader_names_the_other_format(tmp_path):
    assert_refused(save(tmp_path, to_bytes(small_net())), "already an MNN model")
    with pytest.raises(BadFileError, match="it is an ONNX model"):
        read_model(save(tmp_path, holding()))


@pytest.mark.parametrize("reader", [load, read_model, list_model_files])
def test_a_path_that_names_no_file_is_wrong_usage(tmp_path, reader):
    with pytest.raises(UsageError, match="does not exist"):
        reader(tmp_path / "nothing")
    with pytest.raises(UsageError, match="is a folder"):
        reader(tmp_path)


def test_every_truncation_up_to_the_opsets_is_named(tmp_path):
    model = holding(W)
    del model.opset_import[1]
    data = model.SerializeToString()
    for length in [*range(1, 80), 4000, *range(len(data) - 80, len(data))]:
        assert_refused(save(tmp_path, data[:length]), "it is truncated|so it is truncated")


def test_a_huge_claimed_length_allocates_nothing(tmp_path):
    assert_refused(save(tmp_path, b"\x08\x08\x3a" + b"\xff" * 8 + b"\x3f"), "truncated")


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 40, 2000])
def test_deep_nesting_is_named(tmp_path, depth):
    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, onnx.AttributeProto(type="GRAPH").SerializeToString() + field(6, graph)))
    assert_refused(save(tmp_path, holding().SerializeToString() + field(7, graph)), "nested more than")


def test_a_flood_of_tiny_messages_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STRUCTURE_FIELDS", 5000)
    flood = field(1, field(5, b"") * 1000) * 10
    assert_refused(save(tmp_path, holding().SerializeToString() + field(7, flood)), "more than 5,000")


def test_names_that_are_not_utf8_become_text(tmp_path):
    model = holding(W)
    model.graph.node[0].name = model.graph.input[0].name = model.graph.node[0].input[0] = "AB"
    model.graph.initializer[0].name = "wAB"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "AB"
    model.graph.initializer[0].raw_data = bytes(W.nbytes)
    data = model.SerializeToString().replace(b"AB", b"\xc4\xe3")
    for source in save(tmp_path, data), onnx.ModelProto.FromString(data):
        graph = load(source).proto.graph
        dim = graph.input[0].type.tensor_type.shape.dim[0]
        assert {graph.node[0].name, graph.node[0].input[0], graph.input[0].name, dim.dim_param} == {r"\xc4\xe3"}
        assert graph.initializer[0].name == r"w\xc4\xe3"


@pytest.mark.parametrize("location", ["w.bin", "./w.bin", "sub/w.bin", "sub\\w.bin", "权重 w.bin"])
def test_external_data_is_read(tmp_path, location):
    data = tmp_path / location.replace("\\", "/")
    save(data.parent, b"pad" + W.tobytes(), data.name)
    path = save(tmp_path, holding(external(W, location, offset=3), external(W[0], location, "small", offset=3)))
    large, small = weights_of(path)
    assert np.array_equal(large, W) and np.array_equal(small, W[0])
    assert load(path).files == list_model_files(path) == [path, data]
    assert load(path).nbytes == path.stat().st_size + data.stat().st_size


def test_more_data_files_than_can_be_open(tmp_path):
    for index in range(80):
        save(tmp_path, (W + index).tobytes(), f"{index}.bin")
    weights = weights_of(save(tmp_path, holding(*(external(W, f"{index}.bin", f"w{index}") for index in range(80)))))
    assert all(np.array_equal(weight, W + index) for index, weight in enumerate(weights))


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is missing"),
        ({"location": "w.bin/x"}, "is missing"),
        ({"location": "\x1b[2J"}, r"\\x1b"),
        ({"location": ""}, "not a file name"),
        ({"location": "a\0b"}, "not a file name"),
        ({"location": "sub"}, "not a regular file"),
        ({"location": "pointer"}, "LFS"),
        ({"location": "../w.bin"}, "outside"),
        ({"location": "sub\\..\\..\\w.bin"}, "outside"),
        ({"location": "C:w.bin"}, "absolute"),
        ({"offset": 1}, "too short"),
        ({"offset": 2**64}, "too short"),
        ({"offset": -1}, "invalid offset"),
        ({"length": "many"}, "invalid offset"),
        ({"length": 12}, "has 12 bytes"),
    ],
)
def test_faults_of_external_data(tmp_path, entries, words):
    for folder in tmp_path, tmp_path / "m", tmp_path / "m/sub":
        save(folder, W.tobytes(), "w.bin")
    save(tmp_path / "m", POINTER, "pointer")
    assert_refused(save(tmp_path / "m", holding(external(W, **entries))), words)


def test_an_absolute_path_is_refused_even_inside_the_folder(tmp_path):
    assert_refused(save(tmp_path, holding(external(W, save(tmp_path, W.tobytes(), "w.bin")))), "absolute")


def test_a_pointer_is_not_taken_for_a_tiny_tensor(tmp_path):
    save(tmp_path, POINTER, "w.bin")
    assert_refused(save(tmp_path, holding(external(W[0, :4]))), "LFS")


def test_links_may_not_leave_the_folder(tmp_path):
    folder, outside = tmp_path / "m", save(tmp_path / "blobs", W.tobytes(), "w.bin")
    link(save(folder, W.tobytes(), "real").with_name("inside"), "real")
    link(folder / "file", outside)
    link(folder / "sub", outside.parent)
    assert np.array_equal(weights_of(save(folder, holding(external(W, "inside"))))[0], W)
    for location in "file", "sub/w.bin":
        assert_refused(save(folder, holding(external(W, location))), "outside")


@pytest.mark.parametrize("inner", ["rev", "rev/onnx"])
def test_a_hugging_face_cache_works_and_is_no_way_out(tmp_path, inner):
    repo = tmp_path / "models--org--name"
    folder = repo / "snapshots" / inner
    folder.mkdir(parents=True)
    link(folder / "model.onnx", os.path.relpath(save(repo / "blobs", holding(external(W)), "1a"), folder))
    link(folder / "w.bin", os.path.relpath(save(repo / "blobs", W.tobytes(), "2b"), folder))
    assert np.array_equal(weights_of(folder / "model.onnx")[0], W)
    (repo / "blobs/2b").unlink()
    link(repo / "blobs/2b", save(tmp_path, W.tobytes(), "elsewhere"))
    assert_refused(folder / "model.onnx", "outside")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "w.bin")
    assert_refused(save(tmp_path, holding(external(W))), "not a regular file")
    assert_refused(tmp_path / "w.bin", "not a regular file")


def test_a_message_with_external_data_asks_for_the_path():
    assert_refused(holding(external(W)), "pass the path")


@pytest.mark.parametrize("name", ["model.onnx", "w.bin"])
@pytest.mark.parametrize("change", ["append", "replace", "remove"])
def test_a_changed_source_is_noticed(tmp_path, name, change):
    save(tmp_path, W.tobytes(), "w.bin")
    with load(save(tmp_path, holding(external(W)))) as model:
        model.assert_unchanged()
        data = (tmp_path / name).read_bytes()
        if change == "append":
            save(tmp_path, data + b"x", name)
        elif change == "replace":
            save(tmp_path, data, "twin").replace(tmp_path / name)
        else:
            (tmp_path / name).unlink()
        with pytest.raises(BadFileError, match=f"{name}: it changed"):
            model.assert_unchanged()


def test_a_short_read_is_noticed(tmp_path):
    with load(save(tmp_path, holding(W))) as model:
        weight = model.tensor(model.proto.graph.initializer[0])
        os.truncate(model.path, 1000)
        with pytest.raises(BadFileError, match="it changed"):
            weight.read()
