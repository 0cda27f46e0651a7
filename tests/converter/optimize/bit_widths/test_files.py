"""The plan, the page, and what `verify` makes of a file that has a budget."""

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.accuracy.relative_error import RelativeError
from onnx2mnn.converter.cli import main
from onnx2mnn.converter.optimize.bit_widths.search import BitWidthSearch
from tests.converter.optimize.bit_widths.models import error_of, images, network, said, weights
from tests.support import model_of


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """A folder with a model, its samples, and the file and the plan of a search."""
    folder = tmp_path_factory.mktemp("searched")
    onnx.save(network(), folder / "m.onnx")
    (folder / "samples").mkdir()
    for number, sample in enumerate(images(16)):
        np.savez(folder / "samples" / f"{number:02}.npz", **sample)
    flags = ["--inputs", str(folder / "samples"), "--max-error=0.05", "--int8", "--save-plan", str(folder / "p.toml")]
    assert main(["convert", str(folder / "m.onnx"), *flags, "--verify"]) == 0
    return folder


def replay(folder, tmp_path, edit=lambda text: text, model=None, **options):
    (tmp_path / "p.toml").write_bytes(edit((folder / "p.toml").read_text()).encode())
    options |= {"inputs": folder / "samples", "plan": tmp_path / "p.toml"}
    return onnx2mnn.convert(model or folder / "m.onnx", tmp_path / "m.mnn", **options)


@pytest.mark.parametrize("edit", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_plan_gives_the_same_bytes_without_a_search(edit, searched, tmp_path, monkeypatch):
    monkeypatch.delattr(BitWidthSearch, "find_costs")
    assert replay(searched, tmp_path, edit).path.read_bytes() == (searched / "m.mnn").read_bytes()


def with_layer(node, fields):
    def edit(text):
        lines = text.splitlines()
        return "\n".join(f'{{ node = "{node}", {fields} }},' if f'"{node}"' in line else line for line in lines)

    return edit


def test_an_edited_plan_is_followed_and_measured(searched, tmp_path):
    size = (searched / "m.mnn").stat().st_size
    assert replay(searched, tmp_path, with_layer("strong", "bits = 32")).bytes > size + 128 * 64 * 2
    coarse = replay(searched, tmp_path, with_layer("up", "bits = 2"))
    assert "OVER the budget" in said(coarse) and error_of(coarse.path, network(), images(4, seed=1)) > 0.05
    report = onnx2mnn.verify(network(), coarse.path, inputs=images(4, seed=1))
    assert report.status == "fail" and "above 0.05" in report.summary


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (with_layer("strong", "bits = 9"), "from 2 to 8"),
        (with_layer("strong", 'bits = "4"'), "must be an integer"),
        (with_layer("strong", "bits = 4, block = 24"), "block of strong must be one of 16, 32"),
        (with_layer("strong", "bits = 4, blocks = 16"), "'blocks' of layer 3 is unknown"),
        (with_layer("strong", "bits = 4, int8 = true"), "needs bits = 8"),
        (with_layer("depthwise", "bits = 8, symmetric = true, int8 = true"), "that kernel cannot run"),
        (lambda text: text.replace('"strong"', '"other"'), "not those of the model"),
        (lambda text: text.replace("format = 1", "format = 3"), "upgrade"),
        (lambda text: text.replace("0.05", "nan"), "max_error must be"),
        (lambda text: text[:-9], "not valid TOML"),
        (lambda text: "", "not a plan"),
    ],
)
def test_a_bad_plan_is_refused_with_its_cause(edit, words, searched, tmp_path):
    with pytest.raises(onnx2mnn.UsageError, match=words):
        replay(searched, tmp_path, edit)
    assert not (tmp_path / "m.mnn").exists()


def test_a_plan_for_other_weights_or_another_budget_is_refused(searched, tmp_path):
    with pytest.raises(onnx2mnn.UsageError, match="for another model"):
        replay(searched, tmp_path, model=network(**weights(ws=(128, 64, 1, 1))))
    with pytest.raises(onnx2mnn.UsageError, match="another max_error"):
        replay(searched, tmp_path, max_error=0.1)


def test_a_manifest_replays_a_plan_and_converts_again_after_an_edit(searched, tmp_path):
    plan, output = tmp_path / "p.toml", tmp_path / "out" / "m.mnn"
    entry = f"path = '{searched / 'm.onnx'}'\ninputs = '{searched / 'samples'}'\nplan = 'p.toml'\noutput = 'm.mnn'"
    (tmp_path / "all.toml").write_text(f"[[models]]\n{entry}")

    def batch(text):
        plan.write_text(text)
        assert main(["batch", str(tmp_path / "all.toml"), "-o", str(output.parent)]) == 0
        return output.read_bytes()

    text = (searched / "p.toml").read_text()
    assert batch(text) == (searched / "m.mnn").read_bytes() != batch(with_layer("strong", "bits = 32")(text))


VERSION_1 = """format = 1
model = "a8cc2a20d72a52e11ab823e9b40fd3d66da214acc746ad65533bdccd5285859f"
max_error = 0.5
layers = [{ node = "dense", shape = [16, 32, 1, 1], bits = 3, block = 16, symmetric = true }]
"""


def test_a_plan_of_version_1_still_replays(tmp_path):
    weight = (np.arange(512, dtype="f4").reshape(32, 16) % 7 - 3) / 4
    model = model_of("g (float[4, 32] x) => (y) { [dense] y = MatMul(x, w) }", weights={"w": weight})
    (tmp_path / "p.toml").write_text(VERSION_1)
    samples = [{"x": x} for x in np.random.default_rng(0).normal(size=(8, 4, 32)).astype("f4")]
    assert "100% in 3 bits" in said(
        onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=samples, plan=tmp_path / "p.toml")
    )


@pytest.mark.parametrize("option", ["save_plan", "html"])
@pytest.mark.parametrize("name", ["m.onnx", "new.mnn", "samples/00.npz"])
def test_no_file_beside_the_model_replaces_an_input_or_the_output(option, name, searched):
    with pytest.raises(onnx2mnn.Onnx2MnnError):
        options = {"inputs": searched / "samples", "max_error": 0.05, option: searched / name}
        onnx2mnn.convert(searched / "m.onnx", searched / "new.mnn", **options)
    assert not (searched / "new.mnn").exists()


def test_the_page_has_the_uniform_settings_and_each_layer_and_keeps_names_as_text(tmp_path):
    model, name = network(), '<script>"\\\u00e9\n'
    model.graph.node[0].name = name
    files = {"html": tmp_path / "page.html", "save_plan": tmp_path / "p.toml"}
    done = onnx2mnn.convert(model, tmp_path / "m.mnn", inputs=images(8), max_error=0.05, **files)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.count("<script>") == 1 and "&lt;script&gt;" in page
    assert page.count('<tr id="uniform-') == 15 and page.count('<tr id="layers-') == page.count("<rect") == 6
    again = onnx2mnn.convert(model, tmp_path / "again.mnn", inputs=images(8), plan=tmp_path / "p.toml")
    assert again.path.read_bytes() == done.path.read_bytes()


@pytest.mark.parametrize("engines", [{}, {"mnn_engine": "reference", "onnx_engine": "reference"}])
def test_verify_holds_the_budget_on_given_samples_only(engines, searched):
    files = searched / "m.onnx", searched / "m.mnn"
    assert onnx2mnn.verify(*files, inputs=images(8, seed=2), **engines).ok
    noise = [{"x": x} for x in np.random.default_rng(0).normal(size=(4, 1, 16, 8, 6)).astype("f4")]
    assert onnx2mnn.verify(*files, inputs=noise, **engines).status == "fail"
    assert onnx2mnn.verify(*files, inputs=noise, limits={"*": {"error": 1}}, **engines).ok
    generated = onnx2mnn.verify(*files, **engines)
    assert generated.ok and any("the budget of 0.05" in part for part in generated.unexercised)


def test_verify_on_generated_inputs_still_fails_the_file_of_other_weights(searched):
    assert onnx2mnn.verify(network(**weights(ws=(128, 64, 1, 1))), searched / "m.mnn").status == "fail"


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [
        ([[101, 104], [0, 2]], [[101, 103], [0, 2]], 0.5),  # an offset does not count
        ([[1], [4]], [[1], [3]], 0.5**0.5),  # one value for each sample
        ([[0, 3, -1e9, -np.inf]], [[0, 2, -1e9, -np.inf]], 0.5**0.5),
        ([[0, 2, 0]], [[0, 2, -1e9]], np.inf),
        ([[0, np.nan]], [[0, 2]], np.inf),
        ([[0, 2, 2]], [[0, 2]], np.inf),
        ([[]], [[]], 0),
    ],
)
def test_the_error(got, want, expected):
    error = RelativeError()
    for pair in zip(got, want):
        error.add(*(np.array(x, "f4") for x in pair))
    assert error.value() == pytest.approx(expected)
