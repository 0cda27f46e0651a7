import base64
import hashlib
import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import click
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from tests.converter.verify.models import alter_weight, converted, stack
from tests.support import model_of

BUNDLED = ["--onnx-engine", "reference", "--mnn-engine", "reference"]
HOSTILE = "</td></svg><img src=x onerror=\"document.title='owned'\">]]>\x1b[2J\n&"
SPELLED = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """The arguments that verify a model whose fourth layer is altered, and has a hostile name."""
    text, weights = stack(6)
    model = model_of(text, weights=weights)
    model.graph.node[6].name = HOSTILE
    files = converted(tmp_path_factory.mktemp("faulty"), model)
    alter_weight(files[1], HOSTILE)
    return ["verify", *map(str, files), *BUNDLED]


def test_convert_can_verify(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ONNX2MNN_ONNX_ENGINE", "reference")
    monkeypatch.setenv("ONNX2MNN_MNN_ENGINE", "reference")
    model, _ = converted(tmp_path, *stack(1))
    assert main(["convert", str(model), "--verify"]) == 0
    out = capsys.readouterr().out
    assert "MNN on bundled executor" in out
    assert out.endswith("verified: the outputs agree in 8 runs\n")
    onnx.save(model_of("g (float[n] x) => (float[n] y) { y = MatMul (x, w) }", weights={"w": (37, 37)}), model)
    assert main(["convert", str(model), "--verify"]) == 3


def test_the_terminal_report(faulty, capsys):
    assert main([*faulty, "--all-nodes", "--input-shape", "x0=5,16,6,6", "--input-range", "x0=0,2"]) == 1
    out = capsys.readouterr().out
    assert "run 1: x0 [5,16,6,6]" in out
    assert f"first divergence: {SPELLED} (Conv)" in out
    assert re.search(r"relu5 +Relu .* differs", out)
    assert "\x1b" not in out


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_on_a_terminal(faulty, capsys, monkeypatch, no_color, coloured):
    monkeypatch.setattr(click._compat, "isatty", lambda stream: True)
    monkeypatch.setenv("NO_COLOR", no_color)
    main(faulty)
    assert ("\x1b[31m" in capsys.readouterr().out) == coloured


def test_json_and_junit(faulty, tmp_path):
    assert main([*faulty, "--json", str(tmp_path / "r.json"), "--junit", str(tmp_path / "r.xml")]) == 1
    report = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert (report["format"], report["status"], report["first_divergence"]["node"]) == (1, "fail", HOSTILE)
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("8", "8")
    failure = suite.find("testcase/failure")
    assert f"first divergence at {SPELLED} (Conv)" in failure.get("message")
    assert all(words in failure.text for words in (SPELLED, "of its own", "max abs", "cosine"))


def test_could_not_verify_is_an_error_in_junit(tmp_path):
    files = converted(tmp_path, "g (float[n] x) => (float[n] y) { y = MatMul (x, w) }", {"w": (37, 37)})
    assert main(["verify", *map(str, files), *BUNDLED, "--junit", str(tmp_path / "r.xml")]) == 3
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("errors") == "1"


def test_wrong_usage_and_damaged_files(faulty, tmp_path, capsys):
    assert main([*faulty, "--json", faulty[2]]) == 2
    assert main([*faulty, "--input-range", "x0"]) == 2
    assert main(["verify", faulty[2], faulty[1], *BUNDLED]) == 1
    assert "already an MNN model" in capsys.readouterr().err
    (tmp_path / "short.mnn").write_bytes(Path(faulty[2]).read_bytes()[:999])
    for command in ["verify", faulty[1]], ["inspect"]:
        assert main([*command, str(tmp_path / "short.mnn")]) == 1
        assert "cannot read" in capsys.readouterr().err


PROBE = """<script>
const column = n => [...document.querySelectorAll("#nodes tbody tr")].map(row => row.cells[n].textContent);
const seen = {before: column(1), images: document.images.length};
seen.mark = document.querySelector("#first text").textContent;
document.querySelectorAll("#nodes th button")[5].click();
seen.worst = column(1)[0];
document.querySelectorAll("#nodes th button")[5].click();
seen.ascending = column(5).map(Number);
seen.title = document.title;
document.body.textContent = "SEEN" + btoa(JSON.stringify(seen)) + "SEEN";
</script>"""


@pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")
def test_the_page_in_a_browser(faulty, tmp_path):
    main([*faulty, "--html", str(tmp_path / "r.html")])
    page = (tmp_path / "r.html").read_text()
    assert not re.search(r"""(src|href)=["'](?!#)|url\(|@import""", page)
    digest = base64.b64encode(hashlib.sha256(PROBE[8:-9].encode()).digest()).decode()
    (tmp_path / "r.html").write_text(page.replace("script-src", f"script-src 'sha256-{digest}'") + PROBE)
    offline = ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
    flags = ["--headless", "--no-sandbox", "--disable-gpu", *offline, f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run(
        [BROWSER, *flags, "--dump-dom", (tmp_path / "r.html").as_uri()], capture_output=True, timeout=180
    )
    seen = json.loads(base64.b64decode(done.stdout.split(b"SEEN")[1]))
    assert seen["before"] == [f"relu{i}" for i in range(6)]
    assert (seen["worst"], seen["mark"], seen["images"]) == ("relu3", SPELLED, 0)
    assert seen["ascending"] == sorted(seen["ascending"])
    assert seen["title"].startswith("Failed")


def test_inspect_both_formats(tmp_path, capsys):
    model, file = converted(tmp_path, *stack(2))
    for path, conv in (model, "Conv"), (file, "Convolution"):
        assert main(["inspect", str(path), "--json"]) == 0
        facts = json.loads(capsys.readouterr().out)
        assert (facts["format"], facts["kind"], facts["op_counts"][conv]) == (1, path.suffix[1:], 2)
        taps = 9 if path == model else 12  # the first and the last kernel are widened against Winograd's method
        assert facts["weight_bytes"]["float32"] == 2 * 4 * (16 * 16 * taps + 16)
        assert [(port["name"], port["shape"]) for port in facts["inputs"]] == [("x0", ["n", 16, 6, 6])]
        assert [node["name"] for node in facts["graph"]["nodes"] if node["op"] == conv] == ["layer0", "layer1"]
    main(["inspect", str(model)])
    assert "ai.onnx=21" in capsys.readouterr().out
    main(["inspect", str(file)])
    assert f"onnx2mnn {onnx2mnn.__version__}" in capsys.readouterr().out


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("options", "kind", "bits"), [({"fp16": True}, "float16", 16), ({"weight_bits": 4}, "int4", 4)]
)
def test_inspect_counts_compressed_weights(tmp_path, capsys, options, kind, bits, external):
    _, file = converted(tmp_path, *stack(1, 64), external_weights=external, **options)
    main(["inspect", str(file), "--json"])
    count = 64 * 64 * (12 if kind == "float16" else 9)  # a float kernel on the model's input is widened
    assert json.loads(capsys.readouterr().out)["weight_bytes"][kind] == pytest.approx(count * bits / 8, rel=0.01)
