"""One sample of each format that an earlier release has stored still opens."""

import base64
import importlib
import importlib.metadata
import json
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.apps.recording import Recording
from onnx2mnn.converter.batch.cache import make_key
from onnx2mnn.converter.load.fingerprint import fingerprint_model
from tests import ROOT
from tests.converter.batch.support import batch
from tests.converter.optimize.bit_widths.models import error_of, images, network
from tests.harness.wine import NO_TOKENIZERS, skip_under_wine
from tests.support import model_of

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
CACHE_RECORD = {"format": 1, "output": "plain.mnn", "key": "0f", "written": "1e", "notes": ["a note"], "verified": "2d"}
PLAN = """format = 1
model = "bddced244068993238eb8d60dece2e1afa6455932a1c73e297df181d8739d158"
max_error = 0.05
layers = [
    { node = "first", shape = [64, 16, 3, 3], bits = 4, symmetric = true },
    { node = "depthwise", shape = [64, 1, 3, 3], bits = 6 },
    { node = "strong", shape = [128, 64, 1, 1], bits = 5 },
    { node = "faint", shape = [128, 64, 1, 1], bits = 2, symmetric = true },
    { node = "groups", shape = [32, 64, 1, 1], bits = 6 },
    { node = "up", shape = [32, 32, 1, 1], bits = 6, symmetric = true },
]
"""
"""What release 0.2.0 saved for `network()`."""
FOLDER_CONFIG = {
    "hidden_size": 8,
    "onnx2mnn": {"format": 1, "version": "0.2.0", "files": ["llm.mnn", "llm_config.json"]},
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model_of(MODEL), "plain.onnx")


def test_a_manifest_with_every_key_opens_and_what_other_code_has_cached_is_done_again():
    Path("all.toml").write_text(MANIFEST)
    np.savez("data.npz", x=np.ones((1, 2), np.float32))
    Path("out/.onnx2mnn-cache").mkdir(parents=True)
    Path("out/plain.mnn").write_bytes(RELEASED_FILE)
    Path(f"out/.onnx2mnn-cache/{make_key('plain.mnn')[:32]}.json").write_text(json.dumps(CACHE_RECORD))
    for wanted in "converted", "up-to-date":
        status, entries = batch("all.toml", "-j1")
        assert (status, [entry["status"] for entry in entries.values()]) == (0, [wanted] * 3)


def test_a_converted_file_is_inspected_verified_and_taken_back():
    Path("released.mnn").write_bytes(RELEASED_FILE)
    facts = onnx2mnn.inspect("released.mnn")
    assert (facts["writer"], facts["options"]) == ("onnx2mnn 0.1.0", {"biz_code": "shop"})
    assert facts["inputs"][0]["shape"] == ["n", 2]
    back = onnx2mnn.to_onnx("released.mnn").path
    for model in ("plain.onnx", back):
        assert onnx2mnn.verify(model, "released.mnn", onnx_engine="reference", mnn_engine="reference").ok


def test_a_plan_is_replayed():
    Path("plan.toml").write_text(PLAN)
    done = onnx2mnn.convert(network(), "small.mnn", inputs=images(16), plan="plan.toml", save_plan="again.toml")
    assert Path("again.toml").read_text().endswith(PLAN)
    assert error_of(done.path.absolute(), network(), images(8, seed=1)) < 0.06


def test_an_engine_folder_is_known_to_be_ours():
    skip_under_wine(NO_TOKENIZERS)
    from onnx2mnn.converter.llm.folder import list_written_files

    Path("llm_config.json").write_text(json.dumps(FOLDER_CONFIG))
    assert list_written_files(Path()) == ["llm.mnn", "llm_config.json"]


def test_only_plans_have_a_second_version():
    """Whoever raises a version adds a test here that the one before it still opens."""
    paths = [path for top in ("converter", "schema", "transforms") for path in (ROOT / top).rglob("*.py")]
    stored = [path for path in paths if "\nFORMAT_VERSION = " in path.read_text("utf-8")]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in stored]
    versions = {name: importlib.import_module(f"onnx2mnn.{name}").FORMAT_VERSION for name in modules}
    assert {name: version for name, version in versions.items() if version != 1} == {"converter.optimize.plan_file": 2}


def test_a_recording_of_format_1(tmp_path):
    (tmp_path / "recording.json").write_text('{"format": 1, "models": {"3-2f0e1c55": "detector"}}')
    assert Recording(tmp_path).read_index() == {"3-2f0e1c55": "detector"}


def test_a_fingerprint_stays_the_same_so_that_run_finds_stored_files():
    assert fingerprint_model([b"abc", b"de"]) == "5-67406c7d"
