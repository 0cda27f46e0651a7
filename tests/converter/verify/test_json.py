"""The JSON report of `verify` has the keys that the manual shows, and the values that a script may branch on."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx2mnn
from onnx2mnn.converter.cli import main
from tests.converter.verify.models import BUNDLED, as_foreign, converted, op_named, rewrite
from tests.support import missing, model_of

VERIFICATION = """format onnx2mnn status ok summary model converted precision engines cpu tolerance runs checks obstacle
    notes warnings first_divergence nodes losses reproducer preparation"""
PARTS_OF_A_VERIFICATION = {
    "tolerance": "rtol share atol rel_l2 ratio",
    "runs": "name input_shapes",
    "checks": "run name against status problem shape max_abs max_rel cosine rel_l2",
    "first_divergence": """kind node operator attributes value span mnn_ops error_before error_after own_error
        explanation run""",
    "nodes": "position node operator value shape error own_error problem",
    "losses": "node op overflowed error",
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verified(nodes, ours=0, theirs=0, change=None, x=(0.25, 0.25), **options):
    """Verify a model whose constant `k` is `ours` against the file of one where it is `theirs`."""
    text = f"g (float[{','.join(map(str, np.shape(x)))}] x) => (y) {{ {nodes} }}"
    _, file = converted(Path(), text, {"k": np.array(theirs, np.float32)})
    if change:
        rewrite(file, change)
    model = model_of(text, weights={"k": np.array(ours, np.float32)})
    return onnx2mnn.verify(model, file, **BUNDLED | {"inputs": {"x": np.float32(x)}} | options)


def break_the_transpose(net):
    op_named(net, "move", "Permute").main.dims = [0, 7]


ON_ONNXRUNTIME = {"onnx_engine": "onnxruntime"}
SQUARES = "x0 = Add (x, k) " + " ".join(f"x{i + 1} = Mul (x{i}, x{i})" for i in range(11)) + " y = Mul (x11, x11)"
DIVERGENCES = {
    "node": lambda: verified("y = Add (x, k)", 1, 2),
    "span": lambda: verified("a = Sin (x) b = Add (a, k) y = Cos (b)", 1, 2, lambda net: as_foreign(net, ("a", "b"))),
    "near-tie": lambda: verified("s = Add (x, k) y = Round (s)", 0.2499998, 0.2500002, strict=True),
    "drift": lambda: verified(SQUARES, 0.75, 0.750001),
    "overflow": lambda: verified("a = Mul (x, k) b = Mul (a, a) y = Sqrt (b)", 4000, 4000, precision="fp16"),
    "crash": lambda: verified("[move] y = Transpose (x)", change=break_the_transpose, x=np.ones((2, 3))),
    "weights": lambda: verified(
        "a = Conv (x, k) y = Relu (a)", [[[[-1]]]] * 2, [[[[-2]]]] * 2, x=np.ones((1, 1, 2, 2))
    ),
    # ONNX Runtime's long transforms are inexact, so it disagrees with the bundled executor.
    "elusive": lambda: verified("y = DFT (x)", x=np.cos(np.arange(48000.0) ** 2).reshape(1, -1, 1), **ON_ONNXRUNTIME),
}


@pytest.mark.parametrize("kind", DIVERGENCES)
def test_the_kinds_of_divergence(kind):
    report = DIVERGENCES[kind]()
    assert report.first_divergence.kind == report.to_dict()["first_divergence"]["kind"] == kind
    assert report.status == report.to_dict()["status"] == "fail"


@pytest.mark.parametrize("part", PARTS_OF_A_VERIFICATION)
def test_the_keys_of_a_verification(part):
    report = DIVERGENCES["overflow"]()
    plain, rich = report.to_dict()[part], getattr(report, part)
    plain, rich = (plain[0], rich[0]) if isinstance(plain, list) else (plain, rich)
    assert not missing(PARTS_OF_A_VERIFICATION[part], plain) | missing(PARTS_OF_A_VERIFICATION[part], dir(rich))


def test_the_values_of_a_verification():
    model, file = converted(Path(), "g (float[2] x) => (float[2] y) { y = Neg (x) }")
    Path("data").mkdir()
    for stem, name, value in (("input", "x", 1), ("output", "y", -1)):
        onnx.save_tensor(numpy_helper.from_array(np.float32([value] * 2), name), f"data/{stem}_0.pb")
    assert main(["verify", str(model), str(file), "--inputs", "data", "--json", "report.json"]) == 0
    report = json.loads(Path("report.json").read_text())
    assert not missing(VERIFICATION, report)
    assert [report[key] for key in ("format", "status", "ok", "precision")] == [1, "pass", True, "fp32"]
    assert {"rtol": 1e-3, "share": 2e-4, "atol": None, "rel_l2": None}.items() <= report["tolerance"].items()
    assert {side: engine["name"] for side, engine in report["engines"].items()} == {"onnx": "onnxruntime", "mnn": "mnn"}
    assert all(engine["version"] for engine in report["engines"].values())
    assert {(check["against"], check["status"]) for check in report["checks"]} >= {("onnx", "pass"), ("stored", "pass")}


def test_the_other_values_of_a_verification():
    def checks(report):
        return {(check["against"], check["status"]) for check in report.to_dict()["checks"]}

    assert ("weights", "fail") in checks(DIVERGENCES["weights"]())
    assert ("run", "fail") in checks(DIVERGENCES["crash"]())
    assert ("draws", "pass") in checks(verified("y = RandomNormalLike (x)", x=np.ones(500)))
    assert DIVERGENCES["overflow"]().to_dict()["precision"] == "fp16"
    unknown = onnx2mnn.verify(model_of("g (float[2] x) => (y) { y = Nonesuch (x) }"), "model.mnn", **BUNDLED)
    assert (unknown.to_dict()["status"], unknown.to_dict()["ok"]) == ("unverified", False)
    engine = DIVERGENCES["node"]().engines["mnn"]
    assert (engine.name, engine.version) == ("reference", onnx2mnn.__version__)
