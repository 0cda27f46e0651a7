import io
import json
import random
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx2mnn
from onnx2mnn import BadFileError, UsageError, limits
from tests.converter.verify.models import BUNDLED, converted

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    files = converted(tmp_path_factory.mktemp("model"), "g (float[n,3] x) => (float[n,3] y) { y = Neg (x) }")
    return lambda inputs, **options: onnx2mnn.verify(*files, inputs=inputs, **BUNDLED, **options)


def zoo(folder, x, y, names=("x", "y")):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save_tensor(numpy_helper.from_array(x, names[0]), folder / "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(y, names[1]), folder / "output_0.pb")
    return folder


def test_an_npz_arrays_and_folders(verify, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=X.astype(np.float64))
    assert verify(tmp_path / "a.npz").ok
    assert len(verify([{"x": X}, {"x": X[:1]}]).runs) == 2
    assert verify(zoo(tmp_path / "test_data_set_10", X, -X, names=("", ""))).ok
    zoo(tmp_path / "test_data_set_2", X[:1], -X[:1])
    report = verify(tmp_path)
    assert [run.name for run in report.runs] == ["test_data_set_2", "test_data_set_10"]
    assert [check.against for check in report.checks] == ["onnx", "stored"] * 2


def test_stored_outputs_count_and_are_doubted_when_onnx_misses_them_too(verify, tmp_path):
    report = verify(zoo(tmp_path, X, X))
    assert [check.status for check in report.checks] == ["pass", "fail"]
    assert "the ONNX side itself misses the stored output y" in report.warnings[0]
    assert report.first_divergence is None


def test_the_folder_format_of_mnn(verify, tmp_path):
    (tmp_path / "input.json").write_text(json.dumps({"inputs": [{"name": "x", "shape": [2, 3]}], "outputs": ["y"]}))
    np.savetxt(tmp_path / "x.txt", X)
    np.savetxt(tmp_path / "0.txt", -X.ravel())
    assert [check.status for check in verify(tmp_path).checks] == ["pass", "pass"]
    filled = {"inputs": [{"name": "x", "shape": [2, 3], "value": 2}], "outputs": ["y"]}
    (tmp_path / "input.json").write_text(json.dumps(filled))
    assert verify(tmp_path).status == "fail"


@pytest.mark.parametrize(
    "index",
    [
        [],
        {"inputs": [{"name": "x", "shape": [2, 3]}], "outputs": ["../secret"]},
        {"inputs": [{"name": "x", "shape": [4, 3]}]},
        {"inputs": [{"name": "x", "shape": [10**12, 3], "value": 1}]},
    ],
)
def test_a_bad_folder_of_mnn(verify, tmp_path, index):
    (folder := tmp_path / "testdir").mkdir()
    np.savetxt(tmp_path / "secret.txt", X)
    np.savetxt(folder / "x.txt", X)
    (folder / "input.json").write_text(json.dumps(index))
    with pytest.raises(BadFileError, match=r"input\.json"):
        verify(folder)


@pytest.mark.parametrize("name", ["saved", "saved.npz"])
def test_saved_inputs_can_be_given_back(verify, tmp_path, name):
    first = verify(None, save_inputs=tmp_path / name).checks
    again = verify(tmp_path / name).checks
    assert [check[1:] for check in again] == [check[1:] for check in first[: 1 if "." in name else None]]


def test_saving_never_overwrites_the_inputs(verify, tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    with pytest.raises(UsageError, match="would overwrite"):
        verify(tmp_path / "a.npz", save_inputs=tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ({"xx": X}, UsageError, "did you mean 'x'"),
        ({}, UsageError, "no values for the input 'x'"),
        ({"x": X.T}, UsageError, r"does not fit input 'x', which is \[n, 3\]"),
        ({"x": X.astype(int)}, UsageError, "takes float32 values, not int64"),
        ({"x": X.astype(str)}, UsageError, "takes float32"),
        ({"x": X.astype(object)}, BadFileError, "pickle"),
    ],
)
def test_an_npz_that_does_not_fit(verify, tmp_path, arrays, error, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(error, match=message):
        verify(tmp_path / "a.npz")


def test_sizes_are_checked_before_anything_is_allocated(verify, tmp_path, monkeypatch):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3)})
    with zipfile.ZipFile(tmp_path / "lie.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(BadFileError, match="disagree"):
        verify(tmp_path / "lie.npz")
    onnx.save_tensor(onnx.TensorProto(data_type=22, dims=[10**12, 3], raw_data=b"ab"), tmp_path / "input_0.pb")
    with pytest.raises(BadFileError, match="too little data"):
        verify(tmp_path)
    monkeypatch.setattr(limits, "MAX_DATA_SET_BYTES", 1 << 20)
    np.savez_compressed(tmp_path / "bomb.npz", x=np.zeros((10**5, 3), np.float32))
    with pytest.raises(BadFileError, match="the limit is 1 MiB"):
        verify(tmp_path / "bomb.npz")


@pytest.mark.parametrize("name", ["a.npz", "input_0.pb"])
@pytest.mark.parametrize(
    ("data", "message"), [(b"", "empty"), (b"version https://git-lfs", "git lfs pull"), (b"<html>", "HTML page")]
)
def test_a_file_of_another_kind_is_named(verify, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BadFileError, match=message):
        verify(tmp_path / name if name.endswith("npz") else tmp_path)


@pytest.mark.parametrize("name", ["a.npz", "input_0.pb", "output_0.pb"])
def test_damage_gives_only_our_own_errors(verify, tmp_path, name):
    np.savez_compressed(zoo(tmp_path, X, -X) / "a.npz", x=X)
    whole, rng, refused = (tmp_path / name).read_bytes(), random.Random(0), 0
    for _ in range(120):
        data = bytearray(whole[: rng.choice([len(whole), len(whole), rng.randint(1, len(whole))])])
        data[rng.randrange(len(data))] = rng.randrange(256)
        (tmp_path / name).write_bytes(data)
        try:
            verify(tmp_path / name if name.endswith("npz") else tmp_path)
        except (BadFileError, UsageError):
            refused += 1
    assert refused > 30
