"""The JSON that `check`, `ops` and `inspect` print has the keys that the manual shows."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from tests.converter.verify.models import converted
from tests.support import missing, model_of

INSPECTION = "format onnx2mnn model kind bytes writer inputs outputs op_counts weight_bytes metadata graph"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(capsys, *words):
    main([*map(str, words), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["onnx2mnn"]) == (1, onnx2mnn.__version__)
    return report


def test_the_report_of_check(capsys):
    onnx.save(model_of("g (float[2] x) => (y) { y = Nonesuch (x) }"), "refused.onnx")
    onnx.save(model_of("g (float[2] x) => (y) { y = NonZero (x) }"), "noted.onnx")
    refused, noted = printed(capsys, "check", "refused.onnx"), printed(capsys, "check", "noted.onnx")
    assert not missing("reason cause remedy node operator opset", refused["problems"][0]) | missing(
        "topic text nodes", noted["notes"][0]
    )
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
