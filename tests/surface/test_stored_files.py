"""What release 0.1.0 has stored still opens: a .mnn file, a manifest, and a batch's cache."""

import base64
import hashlib
import importlib
import importlib.metadata
import json
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.schema import metadata
from tests.batch.support import batch
from tests.support import model_of

ROOT = Path(__file__).parents[2]
MODEL = "g (float[n,2] x) => (float[n,2] y) <float[2] k = {1, 2}> { a = Add (x, k) y = Relu (a) }"
RELEASED_FILE = zlib.decompress(
    base64.b64decode(
        "eNpdUT1PAkEQnYOTQ6W4GEyIoSAbiiO5ED4SCxq1tzIWJoQYEIxEuSN8KEgglhT8BOPvsfQHUFj5CyysPN/uzR2Hm8y+23sz783O5ilYR2RR"
        "nnKUpQylcTbIpBQwCUateA7bDkLiOeIK8aORylrHQiGV86r5eWmlQFAmkimLKhEoapKP94w645TrT3F4By4Rl8x//XoeIGFgy5LvW0JkVLdE"
        "F52HsTUthHrSL86IMvShYyfaRVQ8pWXsYzMRE8Zv7kPWrZCzBn4iWt7Ge8neea6RmmftttUsBF7BnXTVx1vEK8O1NutQJF9T80qpeW2WHs7Q"
        "DO/ycsIj4vOBejUDmaaqT+CPWoci4mnxe2h8X23LZ4+dDXwFzr4+2vdiWzm6ygl6ku9VLR4Xy8AP9iDlmQyVUpE3NhUXsD63Yn6BmIlbd9Br"
        "jkStbIvHzmDYdR1RE6ViuVgStnD7I/wYitpMtLrP1zduuwN2eOf2xdwWXac/HoGs18VE2GW7LhxhVxqNBgrHo5Cb/uPag+aTZBpz/16u40wq"
        "PccJ5iDl5fcf7opbew=="
    )
)
"""What release 0.1.0 wrote for `MODEL`, with biz_code="shop"."""

MANIFEST = """format = 1

[defaults]
verify = true

[[models]]
path = "plain.onnx"

[[models]]
path = "plain.onnx"
output = "generated.mnn"
input_shapes = { x = [-1, 2] }
outputs = ["y"]
random = "seed-input"
fast_math = true
weight_bits = 4
weight_block = 32
external_weights = true
target_version = "3.0"
biz_code = "shop"
providers = []
timeout = 60
verify_shapes = { x = [3, 2] }
input_ranges = { x = [0, 1] }
seed = 7
runs = 2
rtol = 1
atol = 0.5
onnx_engine = "reference"
mnn_engine = "reference"
precision = "fp16"

[[models]]
path = "plain.onnx"
output = "given.mnn"
fp16 = true
inputs = "data.npz"
rel_l2 = 0.25
"""
# What that release put into the cache's keys: the defaults, then what differs from them for each output.
CONVERTING = dict.fromkeys(["input_shapes", "outputs", "weight_bits", "weight_block", "target_version", "biz_code"])
CONVERTING |= {"random": "native", "fast_math": False, "fp16": False, "external_weights": False}
VERIFYING = dict.fromkeys(["inputs", "input_shapes", "runs", "rtol", "atol", "rel_l2", "onnx_engine", "mnn_engine"])
VERIFYING |= dict.fromkeys(["save_inputs", "reduce", "share"])
VERIFYING |= {"input_ranges": {}, "seed": 0, "precision": "fp32", "timeout": 0, "all_nodes": False}
KEYED = {
    "plain.mnn": ({}, {}),
    "generated.mnn": (
        {"input_shapes": {"x": [-1, 2]}, "outputs": ["y"], "random": "seed-input", "fast_math": True, "weight_bits": 4}
        | {"weight_block": 32, "external_weights": True, "target_version": "3.0", "biz_code": "shop"},
        {"input_shapes": {"x": [3, 2]}, "input_ranges": {"x": [0.0, 1.0]}, "seed": 7, "runs": 2, "rtol": 1.0}
        | {"atol": 0.5, "onnx_engine": "reference", "mnn_engine": "reference", "precision": "fp16"},
    ),
    "given.mnn": ({"fp16": True}, {"rel_l2": 0.25}),
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model_of(MODEL), "plain.onnx")


def digest(data):
    return hashlib.sha256(data).hexdigest()


def key_of(*facts):
    return digest(json.dumps(facts, sort_keys=True).encode())


def write_as_released(target, converting, verifying, data):
    """Write an output and its record. Keys hold the versions of onnx2mnn and the engines, so these are today's."""
    engines = {name: importlib.metadata.version(name) for name in ("MNN", "onnxruntime")}
    key = key_of(onnx2mnn.__version__, [digest(Path("plain.onnx").read_bytes())], CONVERTING | converting, [])
    verified = key_of(key, VERIFYING | verifying, list(data), [digest(x) for x in data.values()], engines)
    record = {"format": 1, "output": target, "key": key, "written": key_of([digest(RELEASED_FILE)])}
    Path("out/.onnx2mnn-cache").mkdir(parents=True, exist_ok=True)
    Path("out", target).write_bytes(RELEASED_FILE)
    Path(f"out/.onnx2mnn-cache/{key_of(target)[:32]}.json").write_text(
        json.dumps(record | {"notes": ["a note"], "verified": verified})
    )


def test_a_manifest_with_every_key_opens_and_what_other_code_has_cached_is_done_again():
    Path("all.toml").write_text(MANIFEST)
    np.savez("data.npz", x=np.ones((1, 2), np.float32))
    for target, keyed in KEYED.items():
        write_as_released(target, *keyed, {".": Path("data.npz").read_bytes()} if target == "given.mnn" else {})
    for wanted in "converted", "up-to-date":
        status, entries = batch("all.toml", "-j1")
        assert (status, {name: entry["status"] for name, entry in entries.items()}) == (0, dict.fromkeys(KEYED, wanted))


def test_a_converted_file_is_inspected_verified_and_taken_back():
    Path("released.mnn").write_bytes(RELEASED_FILE)
    facts = onnx2mnn.inspect("released.mnn")
    assert (facts["writer"], facts["options"]) == ("onnx2mnn 0.1.0", {"biz_code": "shop"})
    assert facts["inputs"][0]["shape"] == ["n", 2]
    back = onnx2mnn.to_onnx("released.mnn").path
    for model in ("plain.onnx", back):
        assert onnx2mnn.verify(model, "released.mnn", onnx_engine="reference", mnn_engine="reference").ok


def test_the_fields_of_the_metadata_block():
    assert metadata.KEY == "onnx2mnn"
    assert metadata.Metadata._fields[:5] == ("version", "options", "inputs", "outputs", "draws")
    assert metadata.Port._fields == ("name", "onnx_type", "shape")
    assert metadata.Draw._fields == ("tensor", "graph", "node", "output", "distribution", "a", "b")


def test_no_format_has_a_second_version_yet():
    """Whoever raises a version adds a test here that the one before it still opens."""
    paths = [path for top in ("converter", "schema", "transforms") for path in (ROOT / top).rglob("*.py")]
    stored = [path for path in paths if "\nFORMAT_VERSION = " in path.read_text("utf-8")]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in stored]
    assert {importlib.import_module(f"onnx2mnn.{name}").FORMAT_VERSION for name in modules} == {1}
