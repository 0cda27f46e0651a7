"""The places that samples come from: files, folders and functions, in `verify`, `convert` and a manifest."""

import json
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx2mnn
from onnx2mnn import BadFileError, UsageError
from onnx2mnn.converter.cli import main
from onnx2mnn.converter.samples.loader import SampleLoader
from onnx2mnn.converter.samples.settings import parse_sample_settings
from onnx2mnn.converter.samples.sizes import InputSpec
from onnx2mnn.converter.verify.settings import check_settings
from onnx2mnn.converter.verify.verifier import verify_model
from tests.converter.batch.support import batch
from tests.converter.verify.models import BUNDLED, converted

X, IDS = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(4)
ONE = [InputSpec("x", X.dtype, ["n", 3])]
TWO = [*ONE, InputSpec("ids", IDS.dtype, ["t"])]
NEG = "g (float[n,3] x) => (float[n,3] y) { y = Neg (x) }"
POOL = "g (float[n,3,h,w] x) => (y) { y = GlobalMaxPool (x) }"
ENGINES = ["--onnx-engine=reference", "--mnn-engine=reference"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, *arrays, **named):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        (np.save if path.lower().endswith(".npy") else np.savez)(file, *arrays, **named)
    return path


def loader(inputs, specs=ONE):
    return SampleLoader(parse_sample_settings({"inputs": inputs}), specs, [])


def values(samples):
    return [{name: array.tolist() for name, array in sample.feeds.items()} for sample in samples]


def test_unnamed_arrays_go_to_the_only_input_that_takes_them():
    odd = np.asfortranarray(X.astype(">f8"))
    assert values(loader([save("a.npy", odd), save("b.npz", X)])) == [{"x": X.tolist()}] * 2
    files = [save("a.npz", IDS, X), save("b.npz", X, IDS), save("c.npz", X, ids=IDS)]
    assert values(loader(files, TWO)) == [{"x": X.tolist(), "ids": IDS.tolist()}] * 3
    narrow = [*ONE, InputSpec("row", X.dtype, [1, 3])]
    assert values(loader(save("d.npz", X[:1], X), narrow)) == [{"x": X.tolist(), "row": X[:1].tolist()}]


@pytest.mark.parametrize(
    ("name", "arrays", "specs", "message"),
    [
        ("a.npy", [X.T], ONE, r"a.npy: the shape \[3, 2\] does not fit input 'x', which is \[n, 3\]"),
        ("a.npz", [X.T], ONE, r"a.npz: the shape \[3, 2\] does not fit input 'x', which is \[n, 3\]"),
        ("a.npz", [X.T, IDS], TWO, r"a.npz: the array arr_0 fits no input: float32 \[3, 2\] for 'x' float32 \[n, 3\]"),
        ("a.npz", [X, X], [*ONE, ONE[0]._replace(name="z")], "fits several inputs"),
        ("a.npz", [X, X], ONE, "has 2 unnamed arrays, and the model needs 1"),
        ("a.npy", [X], TWO, "has 1 unnamed array, and the model needs 2"),
        ("x.npy", [X], TWO, "no values for the input 'ids'"),
    ],
)
def test_a_match_is_never_guessed(name, arrays, specs, message):
    with pytest.raises(UsageError, match=message):
        list(loader(save(name, *arrays), specs))


def test_files_that_are_named_after_the_inputs_make_one_sample():
    for k in (1, 2):
        files = [save(f"in/{k}/X.npy", X * k), save(f"in/{k}/ids.npy", IDS * k)]
    want = [{"x": (X * k).tolist(), "ids": (IDS * k).tolist()} for k in (1, 2)]
    assert (values(loader("in", TWO)), values(loader(files, TWO))) == (want, want[1:])


@pytest.mark.parametrize(("data", "message"), [(b"", "empty"), (b"version https://git-lfs", "git lfs pull")])
@pytest.mark.parametrize("name", ["a.npy", "a.png", "a.wav"])
def test_a_file_of_another_kind_is_named(name, data, message):
    pytest.importorskip({"a.png": "PIL", "a.wav": "soundfile"}.get(name, "numpy"))
    Path(name).write_bytes(data)
    with pytest.raises(BadFileError, match=f"{name}.*{message}"):
        list(loader(name))


def test_an_npy_is_never_unpickled():
    with pytest.raises(BadFileError, match="pickle"):
        list(loader(save("a.npy", X.astype(object))))


def test_a_folder_as_users_have_it():
    for name in ("10.npy", "2.NPY", "cats/A.Npz", ".hidden/a.npy", "__MACOSX/a.npy"):
        save(f"in/{name}", X)
    for name in ("README.md", "._2.npy", "Thumbs.db", "never_run.py"):
        Path("in", name).write_text("raise SystemExit")
    Path("in/zoo/Test_Data_Set_0").mkdir(parents=True)
    onnx.save_tensor(numpy_helper.from_array(X), "in/zoo/Test_Data_Set_0/INPUT_0.PB")
    with suppress(OSError):  # Windows may forbid it
        Path("in/cats/back").symlink_to("..")
    samples = loader("in")
    assert [sample.name for sample in samples] == ["2.NPY", "10.npy", "cats/A.Npz", "zoo/Test_Data_Set_0"]
    assert values(samples) == [{"x": X.tolist()}] * 4  # they can be read again
    assert samples.preparation == ["not read as samples: never_run.py, README.md, Thumbs.db"]
    Path("photos").mkdir()
    Path("photos/a.heic").touch()
    with pytest.raises(UsageError, match=r"photos has no \.npz.*such files as a\.heic"):
        loader("photos")


def test_a_function_in_a_file():
    Path("code").mkdir()
    Path("code/near.py").write_text("import numpy as np\nBUFFER = np.zeros((1, 3))")
    lines = ["from near import BUFFER", "def rows():", " for k in (1, 2):", "  BUFFER[:] = k", "  yield {'x': BUFFER}"]
    lines += ["def bare(): return [BUFFER]", "if __name__ == '__main__': raise SystemExit"]
    Path("code/feeds.py").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    samples, path = loader("code/feeds.py:rows"), list(sys.path)
    assert values(list(samples)) == values(samples) == [{"x": [[1.0] * 3]}, {"x": [[2.0] * 3]}]
    assert [sample.name for sample in samples] == ["feeds.py:rows #1", "feeds.py:rows #2"]
    assert values(loader("code/feeds.py:bare")) == [{"x": [[0.0] * 3]}]
    assert sys.path == path and "near" not in sys.modules


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("f.py", "", "name the function"),
        ("g.py:rows", "", r"g\.py does not exist"),
        ("f.py:row", "def rows(): pass", "did you mean 'rows'"),
        ("f.py:rows", "def rows(:", "SyntaxError"),
        ("f.py:rows", "def rows():\n yield 1 / 0", r"ZeroDivisionError.*line 2 of f\.py"),
        ("f.py:rows", "def rows(): raise SystemExit(0)", "SystemExit"),
        ("f.py:rows", "def rows(): pass", "gave no sample"),
        (
            "f.py:rows",
            "def rows(): yield {'x': [1.0]}",
            r"f\.py:rows, sample 1: the shape \[1\] does not fit input 'x'",
        ),
    ],
)
def test_a_faulty_function(name, code, message):
    Path("f.py").write_text(code)
    with pytest.raises(UsageError, match=message):
        list(loader(name))


def test_python_objects():
    def rows():
        yield {"x": X}

    assert [sample.name for sample in loader([{"x": X}, rows, save("a.npy", X)])] == ["run 1", "run 2", "a.npy"]
    once = loader(rows())
    assert values(once) == [{"x": X.tolist()}]
    with pytest.raises(UsageError, match="give the function"):
        list(once)
    for wrong in (X, [], [X], 5, b"a.npy"):
        with pytest.raises(UsageError, match="inputs must be"):
            loader(wrong)


def test_every_inputs_flag_counts_and_a_long_report_shows_the_failure(capsys):
    converted(Path(), "g (float[n,3] x) => (y) { y = Abs (x) }")[1].rename("abs.mnn")
    converted(Path(), "g (float[n,3] x) => (y) { y = Relu (x) }")
    for k in range(30):
        save(f"good/{k}.npy", X)
    words = ["--inputs", "good", "--inputs", save("bad/0.npy", -X), "--inputs", "good/0.npy", "--json", "report.json"]
    assert main(["verify", "model.onnx", "abs.mnn", *words, *ENGINES]) == 1
    assert len(json.loads(Path("report.json").read_text())["runs"]) == 32
    assert "bad/0.npy: x [2,3]" in (shown := capsys.readouterr().out) and "and 11 more that pass" in shown


def test_samples_are_streamed_with_a_bar():
    files, shown = converted(Path(), NEG), []

    def peak(count):
        for k in range(count):
            save(f"{count}/{k}.npy", np.full((20_000, 3), k, np.float32))
        tracemalloc.start()
        try:
            assert verify_model(*files, check_settings({"inputs": str(count), **BUNDLED}), progress=shown.append).ok
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < 1.3 * peak(4)
    assert "[############------------] 20/40 running 20.npy" in shown


def test_convert_checks_samples_and_writes_the_same_file(capsys):
    model, file = converted(Path(), POOL)
    plain = file.read_bytes()
    pytest.importorskip("PIL.Image").new("RGB", (9, 7), "red").save("a.png")
    assert onnx2mnn.convert(model, inputs=["a.png"], image_mean=0.5).path.read_bytes() == plain
    words = ["convert", "model.onnx", "--inputs", "a.png", "--image-mean", "0.5, 0.4, 0.3", "--image-size", "4x5"]
    assert main(words) == main([*words, "--verify", *ENGINES]) == 0
    assert "resized to 4 by 5 (bilinear), RGB, (pixel / 255 - [0.5, 0.4, 0.3]) / 1" in capsys.readouterr().out
    assert main([*words, "--biz-code", "other", "--inputs", save("b.npy", X)]) == 2
    assert main([*words, "-o", "a.png"]) == 2
    assert file.read_bytes() == plain


def test_no_output_replaces_a_sample():
    model, file = converted(Path(), NEG)
    kept = Path(save("in/z.npz", X)).read_bytes()
    for flag in "--json", "--save-inputs":
        words = ["--inputs", save("a.npy", X), "--inputs", "in", flag, "in/z.npz"]
        assert main(["verify", str(model), str(file), *words, *ENGINES]) == 2
    assert Path("in/z.npz").read_bytes() == kept


def test_a_manifest_prepares_images():
    converted(Path(), POOL)
    pytest.importorskip("PIL.Image").new("RGB", (9, 7), "red").save("a.png")
    models = '[[models]]\npath = "model.onnx"\ninputs = "a.png"\n[[models]]\npath = "model.onnx"\noutput = "b.mnn"'
    Path("all.toml").write_text(f"[defaults]\nverify = true\nimage_size = [4, 5]\n{models}")
    status, entries = batch("all.toml", "-j1", *ENGINES)
    assert status == 0 and entries["b.mnn"]["verification"]["preparation"] == []
    assert entries["model.mnn"]["verification"]["runs"] == [{"name": "a.png", "input_shapes": {"x": [1, 3, 4, 5]}}]


def test_a_function_in_a_file_cannot_disturb_us(tmp_path, capfd):
    Path("data").mkdir()
    Path("data/feeds.py").write_text(
        """import multiprocessing, os, numpy as np
def make(level):
    return np.full((2, 3), level, "f4")
def samples():
    os.chdir(os.path.dirname(__file__))
    print("loading")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield from pool.map(make, [1, 2])
"""
    )
    loader = SampleLoader(parse_sample_settings({"inputs": "data/feeds.py:samples"}), ONE, [])
    assert [sample.feeds["x"].max() for sample in loader] == [1, 2]
    printed = capfd.readouterr()
    assert Path.cwd() == tmp_path and not printed.out and "loading" in printed.err


def test_a_function_that_crashes_is_reported():
    Path("feeds.py").write_text("import os\ndef samples():\n    os._exit(7)\n")
    with pytest.raises(UsageError, match=r"feeds\.py:samples failed: it crashed with status 7"):
        list(SampleLoader(parse_sample_settings({"inputs": "feeds.py:samples"}), ONE, []))
