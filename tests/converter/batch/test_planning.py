"""Sources, manifests and output paths."""

from pathlib import Path

import pytest

from onnx2mnn.converter.batch.planning import plan_jobs
from onnx2mnn.errors import UsageError
from tests import ROOT


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def jobs_of(*sources, **flags):
    return {job.target: job for job in plan_jobs(list(map(Path, sources)), Path("out"), flags)}


def manifest(text, encoding="utf-8"):
    touch("zoo/a.onnx", "zoo/sub/b.onnx", "zoo/sub/c.onnx")
    Path("zoo/m.toml").write_text(text, encoding)
    return "zoo/m.toml"


def test_outputs_mirror_the_paths_below_the_common_folder():
    touch("m/a/model.onnx", "m/b/model.ONNX", "m/b/v1.2.onnx", "m/b/x.txt", "m/b/._x.onnx", "m/.git/x.onnx")
    assert list(jobs_of("m")) == list(jobs_of("m/b", "m/a", "m/a/model.onnx", "m/../m/a"))
    assert list(jobs_of("m")) == ["a/model.mnn", "b/model.mnn", "b/v1.2.mnn"]
    assert list(jobs_of("m/a/model.onnx")) == ["model.mnn"]
    Path("none").mkdir()
    with pytest.raises(UsageError, match=r"no \.onnx file"):
        jobs_of("m", "none")


def test_the_closest_setting_wins():
    text = """
        format = 1
        [defaults]
        weight_bits = 8
        biz_code = "defaults"
        verify = true
        providers = ["ops.py", "package.ops"]
        [[models]]
        path = "."
        [[models]]
        path = "sub/b.onnx"
        weight_bits = false
        biz_code = "own"
        inputs = "b.npz"
        atol = 0
        [[models]]
        path = "sub/b.onnx"
        output = "small/b.mnn"
        verify = false
        input_shapes = { x = [1, 3] }
    """
    jobs = jobs_of(manifest(text, "utf-8-sig"), biz_code="flag")
    assert {name: (job.options.weight_bits, job.options.biz_code) for name, job in jobs.items()} == {
        **dict.fromkeys(["a.mnn", "small/b.mnn", "sub/c.mnn"], (8, "flag")),
        "sub/b.mnn": (None, "own"),
    }
    own, small = jobs["sub/b.mnn"], jobs["small/b.mnn"]
    assert (own.verification.samples.inputs, own.verification.atol) == (Path.cwd() / "zoo/b.npz", 0)
    assert own.providers == (str(Path.cwd() / "zoo/ops.py"), "package.ops")
    assert (small.verification, small.options.input_shapes) == (None, {"x": [1, 3]})


A = '[[models]]\npath = "a.onnx"\n'
B = '[[models]]\npath = "sub/b.onnx"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (A + "weight-bits = 8", r"model 1 \(a.onnx\): there is no key 'weight-bits'; did you mean 'weight_bits'"),
        ("[defaults]\nrtoll = 1\n" + A, r"\[defaults\]: .*did you mean 'rtol'"),
        (A.replace("models", "model"), "did you mean 'models'"),
        ("fp16 = true\n" + A, "belongs under"),
        ('[models]\npath = "a.onnx"', "two brackets"),
        ("format = 2\nnew = 1\n" + A, "upgrade"),
        ("[[models]]\nfp16 = true", "no path"),
        ('[[models]]\npath = "z.onnx"', "does not exist"),
        ('[[models]]\npath = "sub\\model.onnx"', "line 2.*forward slashes"),
        (A + 'fp16 = "false"', "true or false"),
        (A + "rtol = 0x" + "f" * 5000, "'rtol' is too large"),
        ('format = "1"\n' + A, "without quotes"),
        (A + "verify = 0", "true or false"),
        (A + 'rtol = "0,01"', "must be a number"),
        (A + 'providers = "a.py"', "must be a list"),
        (A + 'output = "../a.mnn"', "inside the output folder"),
        (A + 'output = "/a.mnn"', "inside the output folder"),
        (A + 'output = "C:a.mnn"', "inside the output folder"),
        ('[[models]]\npath = "sub"\noutput = "a.mnn"', "cannot have one output"),
        (A + A + "fp16 = true", "would share the output path a.mnn"),
        (A + B + 'output = "A.mnn"', "would share"),
        (A + B + 'output = "a.mnn/b.mnn"', "would share"),
        (A + B + 'output = "a.mnn.weight/b.mnn"', "would share"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        jobs_of(manifest(text))


def test_another_encoding_is_named():
    with pytest.raises(UsageError, match="save it as UTF-8"):
        jobs_of(manifest(A, "utf-16"))


def test_the_manifest_in_the_docs_is_valid():
    page = (ROOT / "docs/batch.md").read_text()
    touch("zoo/models/detector.onnx", "zoo/models/text/encoder.onnx")
    assert len(jobs_of(manifest(page.split("```toml")[1].split("```")[0]))) == 3


def test_patterns_in_a_manifest():
    text = """
        [[models]]
        path = "sub/c.onnx"
        biz_code = "named"
        [[models]]
        path = "**/*"
        biz_code = "first"
        [[models]]
        path = "s?b/[bc].onnx"
        biz_code = "later"
    """
    touch("zoo/notes/readme.txt", "zoo/.hidden.onnx")
    found = {target: job.options.biz_code for target, job in jobs_of(manifest(text)).items()}
    assert found == {"a.mnn": "first", "sub/b.mnn": "later", "sub/c.mnn": "named"}
    for lines, cause in {'path = "*.txt"': "no model matches", 'path = "*"\noutput = "x.mnn"': "one output"}.items():
        with pytest.raises(UsageError, match=f"model 1 .*{cause}"):
            jobs_of(manifest(f"[[models]]\n{lines}"))


def test_patterns_that_no_shell_has_expanded():
    touch("a.onnx", "b.onnx", "c.txt", "v[1].onnx", "v1.onnx")
    assert list(jobs_of("*.onnx")) == list(jobs_of("*")) == ["a.mnn", "b.mnn", "v1.mnn", "v[1].mnn"]
    assert list(jobs_of("v[1].onnx")) == ["v[1].mnn"]
    with pytest.raises(UsageError, match="no model matches"):
        jobs_of("x*.onnx")
