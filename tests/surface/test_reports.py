"""The keys of every JSON report, and the values that a script may branch on."""

import json
from pathlib import Path

import click
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx2mnn
from onnx2mnn.converter.cli import main
from tests.batch.support import batch, save, save_trouble
from tests.support import model_of
from tests.surface import missing
from tests.verify.models import BUNDLED, as_foreign, converted, op_named, rewrite

PROBLEM = "reason cause remedy node operator opset"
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
INSPECTION = "format onnx2mnn model kind bytes writer inputs outputs op_counts weight_bytes metadata graph"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(capsys, *words):
    main([*map(str, words), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["onnx2mnn"]) == (1, onnx2mnn.__version__)
    return report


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
STRICT = {"strict": True} if hasattr(onnx2mnn.Verification, "strict") else {}  # a proved tie is now a warning
SQUARES = "x0 = Add (x, k) " + " ".join(f"x{i + 1} = Mul (x{i}, x{i})" for i in range(11)) + " y = Mul (x11, x11)"
DIVERGENCES = {
    "node": lambda: verified("y = Add (x, k)", 1, 2),
    "span": lambda: verified("a = Sin (x) b = Add (a, k) y = Cos (b)", 1, 2, lambda net: as_foreign(net, ("a", "b"))),
    "near-tie": lambda: verified("s = Add (x, k) y = Round (s)", 0.2499998, 0.2500002, **STRICT),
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


def test_the_report_of_check(capsys):
    onnx.save(model_of("g (float[2] x) => (y) { y = Nonesuch (x) }"), "refused.onnx")
    onnx.save(model_of("g (float[2] x) => (y) { y = NonZero (x) }"), "noted.onnx")
    refused, noted = printed(capsys, "check", "refused.onnx"), printed(capsys, "check", "noted.onnx")
    assert not missing(PROBLEM, refused["problems"][0]) | missing("topic text nodes", noted["notes"][0])
    assert (refused["ok"], refused["problems"][0]["reason"]) == (False, "unknown-operator")
    assert (noted["ok"], noted["needs_module_api"], noted["notes"][0]["topic"]) == (True, True, "module-api")


def test_the_report_of_ops(capsys):
    (relu,) = (row for row in printed(capsys, "ops")["operators"] if row["op_type"] == "Relu")
    assert not missing("domain op_type first_opset last_opset limits source", relu)
    assert (relu["domain"], relu["source"]) == ("", "onnx2mnn")


def test_the_reports_of_inspect(capsys):
    text = """g (bool c, float[n] x) => (float[n] y) {
        y = If <then_branch = t () => (a) { a = Mul (x, k) }, else_branch = e () => (b) { b = Neg (x) }> (c)
    }"""
    source, file = (printed(capsys, "inspect", path) for path in converted(Path(), text, {"k": np.float32(2)}))
    assert (source["kind"], file["kind"]) == ("onnx", "mnn")
    assert not missing(f"{INSPECTION} ir_version opsets", source)
    assert not missing(f"{INSPECTION} runtime_version biz_code options subgraphs", file)
    port = {"name": "x", "type": "float32", "shape": ["n"]}
    assert port.items() <= source["inputs"][1].items()
    assert (port | {"onnx_type": "float32"}).items() <= file["inputs"][1].items()
    assert source["graph"]["constants"] == {"k": {"type": "float32", "shape": []}}
    for graph in (source["graph"], file["graph"], file["subgraphs"][0]):
        assert not missing("name inputs outputs nodes", graph)
        assert not missing("name op inputs outputs attributes", graph["nodes"][0])


def test_the_report_of_batch():
    for how in ("kill", "memory", "wait", "wrong"):
        flags = save_trouble(Path(f"models/{how}.onnx"), how)
    save(Path("models/good.onnx"))
    save(Path("models/unknown.onnx"), "y = Nonesuch (x)")
    Path("models/opaque.py").write_text(
        "from onnx2mnn.provider import operator\n"
        "op = operator('Opaque', domain='my', inputs={'x': None}, reference=lambda x: 1 / 0)(lambda b, x: x + 1)"
    )
    save(Path("models/opaque.onnx"), "y = my.Opaque (x)")
    Path("models/all.toml").write_text('[[models]]\npath = "."\n[[models]]\npath = "wait.onnx"\ntimeout = 0.5')
    flags += ["--provider", "models/opaque.py", "--verify", "--onnx-engine=reference", "--mnn-engine=reference", "-j1"]
    status, entries = batch("models/all.toml", *flags)
    assert {name.removesuffix(".mnn"): entry["status"] for name, entry in entries.items()} == {
        "good": "converted",
        "kill": "crashed",
        "memory": "error",
        "opaque": "unverified",
        "unknown": "refused",
        "wait": "timeout",
        "wrong": "differs",
    }
    report = json.loads(Path("report.json").read_text())
    assert (status, report["format"], report["ok"]) == (1, 1, False)
    assert not missing("format onnx2mnn ok summary models", report)
    assert not missing("model output ok status message problems notes bytes verification seconds", entries["good.mnn"])
    assert not missing(VERIFICATION, entries["good.mnn"]["verification"])
    assert not missing(PROBLEM, entries["unknown.mnn"]["problems"][0])


def test_a_batch_that_is_stopped_reports_what_has_not_run(monkeypatch):
    def interrupt_once(*_, **__):
        monkeypatch.setattr(click, "echo", echo)
        raise KeyboardInterrupt

    echo, models = click.echo, [save(Path(f"{name}.onnx")) for name in "ab"]
    monkeypatch.setattr(click, "echo", interrupt_once)
    status, entries = batch(*models, "-j1")
    assert (status, entries["b.mnn"]["status"]) == (130, "not-run")
