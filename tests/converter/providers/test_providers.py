"""Providers from the outside: declared, loaded, and known to every command."""

import json
import re
import runpy
import shutil
import sys
import tomllib
import types

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from onnx2mnn.provider import Builder, Value, extra_op, operator, plugin_op, random_normal, random_uniform, refuse
from onnx2mnn.schema.file import read_model
from tests import ROOT
from tests.harness.runtime import run_on_runtime

EXAMPLE = ROOT / "examples/noisy_relu/noisy_relu.py"
BUNDLED = {"onnx_engine": "reference", "mnn_engine": "reference"}


def model(nodes, opset=21, version=1, x="float[2,3] x", y="float[2,3] y"):
    head = f'<ir_version: 10, opset_import: ["": {opset}, "my": {version}, "com.example": 1]>'
    return onnx.parser.parse_model(f"{head} g ({x}) => ({y}) {{ {nodes} }}")


def provider(*operators, name="mine"):
    module = types.ModuleType(name)
    module.OPERATORS = list(operators)
    return module


def scale(factor=2.0, op_type="Scale", **settings):
    settings = {"domain": "my", "inputs": {"x": ["float32"]}, "reference": lambda x: x * factor} | settings
    return operator(op_type, **settings)(lambda b, x: x * factor)


@pytest.fixture
def noisy(tmp_path):
    text = runpy.run_path(str(EXAMPLE.with_name("make_model.py")))["MODEL"]
    onnx.save(onnx.parser.parse_model(text), tmp_path / "noisy.onnx")
    return tmp_path / "noisy.onnx"


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """The example as pip would install it."""
    site = tmp_path / "site"
    info = site / "onnx2mnn_noisy_relu-1.0.dist-info"
    info.mkdir(parents=True)
    shutil.copy(EXAMPLE, site)
    project = tomllib.loads(EXAMPLE.with_name("pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
    monkeypatch.syspath_prepend(site)
    yield site
    sys.modules.pop("noisy_relu", None)


def test_the_example_gives_the_right_noise_on_the_runtime(noisy):
    done = onnx2mnn.convert(noisy, providers=[EXAMPLE])
    x = np.repeat([[3.0], [-3.0]], 64, 0).repeat(256, 1).astype(np.float32)
    y = run_on_runtime(done.path, [{"x": x}])[0]["y"]
    assert y[:64].mean() == pytest.approx(3.5, abs=0.01) and y[:64].var() == pytest.approx(0.04, rel=0.05)
    assert y[64:].min() == 0 and np.median(y[64:]) == pytest.approx(0.5, abs=0.01)
    assert any("Relu is converted by the provider" in note.text for note in done.notes)


@pytest.mark.parametrize("random", ["native", "seed-input"])
def test_every_command_knows_the_example(noisy, capsys, random):
    flags = ["--provider", str(EXAMPLE)]
    assert main(["check", str(noisy)]) == 1
    assert main(["check", str(noisy), *flags]) == 0
    assert main(["convert", str(noisy), "--verify", "--random", random, *flags]) == 0
    pair = ["verify", str(noisy), str(noisy.with_suffix(".mnn")), "--mnn-engine", "reference"]
    assert (main(pair), main(pair + flags)) == (3, 0)
    capsys.readouterr()
    assert main(["ops", "--json", *flags]) == 0
    rows = json.loads(capsys.readouterr().out)["operators"]
    assert {row["op_type"] for row in rows if "noisy_relu.py" in row["source"]} == {"Relu", "NoisyRelu"}


def test_the_variable_names_providers(noisy, monkeypatch):
    monkeypatch.setenv("ONNX2MNN_PROVIDER", str(shutil.copy(EXAMPLE, noisy.with_name("with space.py"))))
    assert main(["check", str(noisy)]) == 0


@pytest.mark.parametrize("also", [[], ["noisy_relu"], [EXAMPLE]])
def test_an_installed_plug_in_needs_no_flag_and_is_loaded_once(noisy, plug_in, also):
    done = onnx2mnn.convert(noisy, providers=also)
    assert any("the plug-in onnx2mnn-noisy-relu" in note.text for note in done.notes)
    assert onnx2mnn.verify(noisy, done.path, providers=also, **BUNDLED).ok


def test_a_broken_plug_in_is_named(noisy, plug_in):
    (plug_in / "noisy_relu.py").write_text("import a_module_that_is_not_there")
    with pytest.raises(onnx2mnn.ProviderError, match=r"onnx2mnn-noisy-relu does not load.*uninstall"):
        onnx2mnn.check(noisy)


def test_providers_do_not_leak_into_the_next_call(tmp_path):
    relu, scaled = model("y = Relu (x)"), model("y = my.Scale (x)")
    before = onnx2mnn.convert(relu, tmp_path / "a.mnn").path.read_bytes()
    mine = [provider(scale(), scale(3.0, "Relu", domain="", replaces=True))]
    assert onnx2mnn.check(scaled, providers=mine).ok
    assert onnx2mnn.convert(relu, tmp_path / "a.mnn", providers=mine).path.read_bytes() != before
    assert onnx2mnn.verify(relu, tmp_path / "a.mnn", providers=mine, mnn_engine="reference").ok
    assert onnx2mnn.verify(relu, tmp_path / "a.mnn", **BUNDLED).status == "fail"
    assert not onnx2mnn.check(scaled).ok
    assert onnx2mnn.convert(relu, tmp_path / "a.mnn").path.read_bytes() == before


def test_a_model_cannot_name_code(tmp_path, monkeypatch):
    (tmp_path / "my.py").write_text("raise SystemExit('loaded')")
    monkeypatch.syspath_prepend(tmp_path)
    proto = model("y = my.Scale (x)")
    onnx.helper.set_model_props(proto, {"providers": "my", "onnx2mnn": '{"options": {"providers": ["my"]}}'})
    onnx.save(proto, tmp_path / "my.onnx")
    assert [problem.reason for problem in onnx2mnn.check(tmp_path / "my.onnx").problems] == ["unknown-operator"]


@pytest.mark.parametrize(
    ("providers", "message"),
    [
        ([provider(scale(op_type="Relu", domain=""))], "Relu is claimed by both onnx2mnn and the provider mine"),
        ([provider(scale()), provider(scale(), name="other")], "both the provider mine and the provider other"),
        ([provider(scale(op_type="Rellu", domain="", replaces=True))], "did you mean 'Relu'"),
        ([provider()], "declares no operator"),
        (["no_such.module"], "not an installed module"),
        (["no_such.py"], "not a file"),
        ("a.py", "must be a list"),
    ],
)
def test_clashes_and_mistakes_are_named(providers, message):
    with pytest.raises(onnx2mnn.UsageError, match=message):
        onnx2mnn.check(model("y = Relu (x)"), providers=providers)


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("op_type", ["Affine", "ThresholdedRelu"])
def test_a_provider_that_is_older_than_a_built_in_rule_still_applies(tmp_path, op_type, replaces):
    mine = [provider(scale(5.0, op_type, domain="", opsets=9, replaces=replaces))]
    path = onnx2mnn.convert(model(f"y = {op_type} (x)", opset=9), tmp_path / "a.mnn", providers=mine).path
    assert (run_on_runtime(path, [{"x": np.full((2, 3), -1.0)}])[0]["y"] == -5).all()


def test_each_opset_gets_its_own_transform_and_kernel(tmp_path):
    relu = scale(5.0, "Relu", domain="", opsets=13, replaces=True)
    mine = [provider(scale(2.0, opsets=1), scale(3.0, opsets=range(2, 4)), relu)]
    for opset, version, want in (12, 1, 0), (13, 1, -10), (13, 3, -15), (14, 2, 0):
        proto = model("h = Relu (x) y = my.Scale (h)", opset, version)
        path = onnx2mnn.convert(proto, tmp_path / "a.mnn", providers=mine).path
        assert (run_on_runtime(path, [{"x": np.full((2, 3), -1.0)}])[0]["y"] == want).all()
        assert onnx2mnn.verify(proto, path, providers=mine, **BUNDLED).ok
    assert onnx2mnn.check(model("y = my.Scale (x)", version=4), providers=mine).problems[0].reason == "opset"


@operator(
    "Affine",
    domain="my",
    inputs={"x": ["float32"], "bias": None},
    attributes={"gain": float, "perm": [0, 1], "table": np.ndarray | None, "mode": "plain"},
    reference=lambda x, bias=0, *, gain, perm, table, mode: (x.transpose(perm) * gain + bias, x + table),
)
def affine(b, x, bias=None, *, gain, perm, table, mode):
    if mode != "plain":
        refuse(f"mode={mode} is not supported", "use plain")
    y = b.transpose(x, perm) * gain
    return y if bias is None else y + bias, x + b.const(table)


def test_optional_inputs_defaults_tensors_and_several_outputs(tmp_path):
    proto = model("a, b = my.Affine <gain = 2.0, table = float[3] {1, 2, 3}> (x) y = Mul (a, b)")
    path = onnx2mnn.convert(proto, tmp_path / "a.mnn", providers=[provider(affine)]).path
    assert (run_on_runtime(path, [{"x": np.ones((2, 3))}])[0]["y"] == [4, 6, 8]).all()
    assert onnx2mnn.verify(proto, path, providers=[provider(affine)], **BUNDLED).ok


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = my.Affine (x)", "gain is missing"),
        ("y = my.Affine <gain = 2> (x)", "gain must be float, not int"),
        ("y = my.Affine <gian = 2.0> (x)", "did you mean 'gain'"),
        ("y = my.Affine <gain = 2.0> (x, x, x)", "at most 2"),
        ("y = my.Affine <gain = 2.0> ()", "input x is missing"),
        ("i = Cast <to = 6> (x) y = my.Affine <gain = 2.0> (i)", "must be float32, not int32"),
        ('y = my.Affine <gain = 2.0, mode = "odd"> (x)', "mode=odd is not supported"),
    ],
)
def test_nodes_are_held_to_the_schema(nodes, cause):
    (problem,) = onnx2mnn.check(model(nodes), providers=[provider(affine)]).problems
    assert cause in problem.cause and problem.operator == "my::Affine"


@pytest.mark.parametrize(
    "settings", [{"inputs": {"z": None}}, {"attributes": {"k": 1}}, {"inputs": {"x": ["flot"]}}, {"opsets": 0}]
)
def test_a_declaration_that_does_not_fit_fails_at_once(settings):
    with pytest.raises(onnx2mnn.ProviderError, match="my::Scale"):
        scale(**settings)


@pytest.mark.parametrize(
    ("old", "new", "command", "status", "words"),
    [
        ("import math", "import math +", "check", 2, "does not load: SyntaxError"),
        ("import math", "raise SystemExit(0)", "check", 2, "does not load: SystemExit"),
        ("b.relu(x + noise)", "1 / 0", "check", 2, "ZeroDivisionError: division by zero (line "),
        ("b.relu(x + noise)", "None", "check", 2, "returns a Value"),
        ("np.maximum(x + noise, 0)", "x.nothing", "convert", 3, "reference kernel of the provider"),
    ],
)
def test_a_providers_fault_is_its_own(noisy, capsys, old, new, command, status, words):
    file = noisy.with_name("faulty.py")
    file.write_text(EXAMPLE.read_text().replace(old, new))
    assert main([command, str(noisy), "--provider", str(file), *["--verify"] * (command == "convert")]) == status
    said = "".join(capsys.readouterr())
    assert words in said and "faulty.py" in said and "bug in onnx2mnn" not in said


def test_verify_sees_noise_of_the_wrong_width(noisy):
    file = noisy.with_name("wrong.py")
    file.write_text(EXAMPLE.read_text().replace("b.dims(x), mean, math.sqrt(variance)", "b.dims(x), mean, variance"))
    report = onnx2mnn.verify(noisy, onnx2mnn.convert(noisy, providers=[file]).path, providers=[file], **BUNDLED)
    assert report.status == "fail" and "expected normal(0.5, 0.2)" in report.summary


def test_several_draws_of_one_node_are_shared_in_order(tmp_path):
    def reference(x, draw):
        return x + draw("uniform", x.shape, 1, 2) * draw("normal", x.shape, 0, 1)

    @operator("Jitter", domain="my", inputs={"x": None}, reference=reference)
    def jitter(b, x):
        return x + random_uniform(b, b.dims(x), 1, 2) * random_normal(b, b.dims(x))

    proto, mine = model("y = my.Jitter (x)"), [provider(jitter)]
    assert onnx2mnn.verify(proto, onnx2mnn.convert(proto, tmp_path / "a.mnn", providers=mine).path, providers=mine).ok


@pytest.mark.parametrize(("emit", "op_type"), [(plugin_op, "Plugin"), (extra_op, "Extra")])
def test_a_native_op_keeps_its_attributes_and_is_never_called_verified(tmp_path, emit, op_type):
    given = {"s": "t", "i": 3, "f": 0.5, "b": True, "ints": [1, 2], "floats": [0.5], "texts": ["a"], "w": np.eye(2)}

    @operator("Warp", domain="my", inputs={"x": None}, reference=np.negative)
    def warp(b, x):
        first, _ = emit(b, "MyWarp", [x], [x, ("int32", [b.dim(x, 0), None])], given)
        return emit(b, "Bare", [first], [first])

    proto, mine = model("y = my.Warp (x)"), [provider(warp)]
    done = onnx2mnn.convert(proto, tmp_path / "a.mnn", providers=mine)
    op, bare = (op for op in read_model(done.path).net.ops if op.type == op_type)
    got = {attribute.key: attribute for attribute in op.main.attributes}
    assert (op.main.type, len(op.outputs), list(got)) == ("MyWarp", 2, sorted(given))
    assert (got["s"].s, got["i"].i, got["f"].f, got["b"].b) == ("t", 3, 0.5, True)
    assert (got["ints"].items.ints, got["floats"].items.floats, got["texts"].items.strings) == ([1, 2], [0.5], ["a"])
    assert got["w"].tensor.float32s.tolist() == [1, 0, 0, 1]
    assert vars(bare.main)["attributes"] == [], "the runtime reads this vector without asking if it is there"
    assert "MyWarp" in done.notes[0].text
    assert onnx2mnn.verify(proto, done.path, providers=mine).status == "unverified"


def test_the_docs_promise_only_what_exists_and_quote_the_example():
    page = (ROOT / "docs/providers.md").read_text()
    for prefix, owner in ("b", Builder), ("x", Value):
        names = set(re.findall(rf"`{prefix}\.(\w+)", page))
        assert names and names <= set(dir(owner))
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]:
        assert block in EXAMPLE.read_text()


def test_a_guard_covers_what_a_provider_builds(tmp_path):
    grow = operator("Grow", domain="my", inputs={"x": ["float32"]}, reference=np.exp)(lambda b, x: b.exp(x))
    converted = onnx2mnn.convert(model("y = my.Grow(x)"), tmp_path / "model.mnn", providers=[provider(grow)])
    x = np.float32([[88.5, -200, 0], [1, 87.5, -1]])
    (result,) = run_on_runtime(converted.path, [{"x": x}])
    np.testing.assert_allclose(result["y"], np.exp(x), rtol=1e-4)
