"""The metrics of a lossy file, and the limits on them."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.converter.accuracy.compare import Tolerance, compare
from onnx2mnn.converter.accuracy.metrics import Metrics
from onnx2mnn.converter.cli import main
from tests.converter.verify.models import BUNDLED, converted

FLAGS = ["--onnx-engine", "reference", "--mnn-engine", "reference"]
CLASSIFIER = """g (float[64,64] x) => (logits, label, mask) {
    [dense] logits = MatMul (x, w) label = ArgMax <axis = 1> (logits) mask = Greater (logits, zero)
}"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return converted(Path(), CLASSIFIER, {"w": (64, 32), "zero": np.float32(0)}, weight_bits=4)


def metrics(*runs, **limits):
    found = Metrics("y", limits)
    for got, want in runs:
        got, want = np.array(got), np.array(want)
        comparison = compare(got, want, Tolerance())
        found.add(got, want, comparison.rel_l2, comparison.cosine)
    return {metric.name: metric.value for metric in found}


def test_shares_are_taken_over_all_runs_and_other_figures_from_the_worst():
    found = metrics(([[0.0, 2, 1]], [[0.0, 2, 1]]), ([[0.0, 1, 2]], [[0.0, 2, 1]]), top2=0)
    assert (found["top1"], found["top2"], found["cosine"]) == (0.5, 1, pytest.approx(0.8))
    assert found["rel_l2"] == pytest.approx(np.sqrt(2 / 5))
    assert found["psnr"] == pytest.approx(10 * np.log10(4 / (2 / 3)))


def test_masks_and_labels():
    assert metrics(([True, True, False, False], [True, False, True, False])) == {"top1": 0.5, "iou": 1 / 3}
    assert metrics(([[[0.6, 0.4, 0.9]]], [[[0.7, 0.6, 0.8]]]))["iou"] == 2 / 3
    assert metrics(([2.0, -1, 3], [2.0, 1, 3]), iou=0)["iou"] == 2 / 3
    channels = np.arange(12.0).reshape(1, 3, 2, 2)
    assert metrics((channels[:, ::-1], channels))["top1"] == 0


def test_a_lossy_file_gets_its_metrics_and_may_flip_a_few_labels(files):
    report = onnx2mnn.verify(*files, runs=2, **BUNDLED)
    found = {(metric.output, metric.name): metric for metric in report.metrics}
    assert report.ok
    assert {name for output, name in found if output == "logits"} == {"rel_l2", "cosine", "psnr", "top1", "top5"}
    assert found["label", "top1"].limit < found["label", "top1"].value == found["logits", "top1"].value < 1
    assert found["mask", "iou"].limit < found["mask", "iou"].value < 1


@pytest.mark.parametrize(
    ("output", "metric", "loose", "tight"),
    [
        ("logits", "top1", 0.6, 0.99),
        ("logits", "top5", 0.6, 0.99),
        ("logits", "cosine", 0.98, 0.9999),
        ("logits", "psnr", 25, 60),
        ("logits", "rel_l2", 0.2, 0.01),
        ("label", "top1", 0.5, 1),
        ("mask", "iou", 0.8, 0.999),
    ],
)
def test_each_limit_decides(files, output, metric, loose, tight):
    assert onnx2mnn.verify(*files, runs=2, limits={output: {metric: loose}}, **BUNDLED).ok
    report = onnx2mnn.verify(*files, runs=2, limits={output: {metric: tight}}, **BUNDLED)
    assert (report.exit_status, {check.name for check in report.checks if check.status == "fail"}) == (1, {output})


def test_limits_by_flag(files, capsys):
    words = ["verify", *map(str, files), *FLAGS, "--runs", "1"]
    assert main([*words, "--limit", "top5=0.5", "--limit", "logits:cosine=0.9", "--json", "r.json"]) == 0
    assert "(limit 0.9)" in capsys.readouterr().out
    assert {"output": "logits", "name": "top5", "limit": 0.5}.items() <= json.loads(Path("r.json").read_text())[
        "metrics"
    ][4].items()
    assert main([*words, "--limit", "psnr=90"]) == 1
    assert main([*words, "--limit", "label:top5=0.5"]) == 3
    for limit, message in [
        ("top1", "form"),
        ("top=1", "no metric"),
        ("top1=99", "0 to 1"),
        ("logit:iou=1", "'logits'"),
    ]:
        assert main([*words, "--limit", limit]) == 2
        assert message in capsys.readouterr().err


def test_limits_in_a_manifest_and_the_faulty_node_in_its_junit(files):
    entry = '[[models]]\npath = "model.onnx"\noutput = "%s.mnn"\nlimits = { logits = { %s } }\n'
    entries = entry % ("good", "top1 = 0.5") + entry % ("bad", "rel_l2 = 0.001")
    Path("all.toml").write_text("[defaults]\nverify = true\nweight_bits = 4\nstrict = true\n" + entries)
    assert main(["batch", "all.toml", "-o", "out", "-j1", *FLAGS, "--junit", "r.xml"]) == 1
    (failure,) = ElementTree.parse("r.xml").findall(".//failure")
    assert all(words in failure.text for words in ("first divergence: dense (MatMul)", "of its own", "max abs"))
