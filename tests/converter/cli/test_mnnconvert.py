"""MNNConvert's command line: every flag does its job, or stops and says what to use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from onnx2mnn.converter.cli.mnnconvert_flags import FLAGS, describe_flag
from onnx2mnn.schema.file import read_model
from tests import ROOT
from tests.support import model_of

BASE = "-f ONNX --modelFile a.onnx --MNNModel a.mnn "
WEIGHT = np.random.default_rng(0).standard_normal((64, 32)).astype(np.float32)
PROPERTIES = {"character": "a\nb\n中\n" * 3000, "author": "", "ключ": "é"}

MNN_3_6_1 = """
    help version framework modelFile batch keepInputFormat optimizeLevel optimizePrefer prototxt MNNModel fp16
    benchmarkModel bizCode debug forTraining weightQuantBits weightQuantAsymmetric weightQuantBlock hqq
    weightQuantScaleBit compressionParamsFile OP saveStaticModel targetVersion customOpLibs info authCode
    inputConfigFile testdir testconfig thredhold JsonFile alignDenormalizedValue detectSparseSpeedUp saveExternalData
    useGeluApproximation convertMatmulToConv transformerFuse transformerFuseC4 groupConvNative allowCustomOp
    useOriginRNNImpl splitBlockQuant dumpPass
"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = model_of("g (float[n,64] x) => (float[n,32] y) { y = MatMul (x, w) }", weights={"w": WEIGHT})
    onnx.helper.set_model_props(proto, PROPERTIES)
    onnx.save(proto, "a.onnx")
    Path("config.txt").write_bytes(
        b"\xef\xbb\xbf# shapes\r\ninput_size = 1\r\ninput_names = x\r\ninput_dims = 5x64\r\n"
    )


@pytest.fixture
def run(capsys):
    return lambda line: (main(line.split()), "".join(capsys.readouterr()))


def test_the_table_has_every_flag_and_is_the_one_in_the_docs():
    assert set(FLAGS) == {*MNN_3_6_1.split(), "provider"}
    table = "".join(f"| `--{name}` | {describe_flag(flag)} |\n" for name, flag in FLAGS.items())
    assert f"| --- | --- |\n{table}\n" in (ROOT / "docs/mnnconvert.md").read_text()


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--weightQuantBits 3 --hqq", {"weight_bits": 3}),
        ("--bizCode biz", {"biz_code": "biz"}),
        ("--bizCode=first --bizCode= a=b --", {"biz_code": "a=b"}),
        *((spelling, {"fp16": True}) for spelling in ("--fp16", "--fp16=1", "--fp16=true", "--fp16 True", "--fp16=")),
        ("--weightQuantBits 8 --weightQuantBlock -1 --weightQuantAsymmetric", {"weight_bits": 8}),
        ("--weightQuantBits=4 --weightQuantBlock=32 --weightQuantScaleBit 32", {"weight_bits": 4, "weight_block": 32}),
        ("--weightQuantBits 0 --weightQuantBlock 32 --batch 0", {}),
        ("--saveExternalData", {"external_weights": True}),
        ("--batch 3", {"input_shapes": {"x": [3, 64]}}),
        ("--batch 3 --saveStaticModel", {"input_shapes": {"x": [3, 64]}, "static": True}),
        ("--batch 3 --saveStaticModel --inputConfigFile config.txt", {"input_shapes": {"x": [5, 64]}, "static": True}),
        ("--useGeluApproximation 1", {"fast_math": True}),
        *((f"--targetVersion {version}", {"target_version": "3.0"}) for version in ("3", "3.0", "3.0f")),
        ("--keepInputFormat=1 --optimizeLevel 2 --optimizePrefer 2 --allowCustomOp --debug", {}),
        ("--framework=ONNX --f ONNX --convertMatmulToConv 1 --alignDenormalizedValue 0 --transformerFuseC4 0", {}),
    ],
)
def test_a_flag_does_what_its_option_does(run, flags, options):
    status, said = run(BASE + flags)
    assert status == 0 and "Converted Success!" in said
    for path in onnx2mnn.convert("a.onnx", "b.mnn", **{"biz_code": "MNNTest", **options}).files:
        assert path.read_bytes() == Path("a" + path.name[1:]).read_bytes()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        *(
            (f"--{name}={flag.kind != 'bool' and (1 if flag.kind == 'switch' else -7)}", flag.instead.replace("`", ""))
            for name, flag in FLAGS.items()
            if flag.takes is not None
        ),
        ("--keepInputFormat 0", "never NC4HW4"),
        ("--fp16=0", "as on"),
        ("--saveExternalData false", "as on"),
        ("--fp16=maybe", "1 or 0"),
        ("--fp16 --weightQuantBits 8", "choose one"),
        ("--weightQuantBits 9", "use 2 to 8"),
        ("--weightQuantBits 8bits", "an integer"),
        ("--weightQuantBit 8", "did you mean 'weightQuantBits'"),
        ("--thredhold nan", "a number"),
        ("--bizCode --fp16", "needs a value"),
        ("stray", "belongs to no flag"),
        ("-- --fp16", "belongs to no flag"),
        ("--saveStaticModel", "--inputConfigFile"),
        ("--inputConfigFile nowhere.txt", "cannot read"),
        ("--inputConfigFile a.onnx", "cannot use"),
        ("--testdir nowhere", "not a folder"),
        ("--OP", "only lists"),
        ("-f MNN", "only --modelFile and --info"),
        ("--hqq --forTraining", "training"),
    ],
)
def test_a_flag_that_cannot_do_its_job_stops(run, flags, words):
    status, said = run(BASE + flags)
    assert status == 2 and words in said and not Path("a.mnn").exists()


def test_flags_that_only_print(run):
    assert run("-f ONNX --modelFile a.onnx")[0] == 2
    assert run("-v") == (0, f"onnx2mnn {onnx2mnn.__version__}\n")
    assert "--weightQuantBits" in run("-f ONNX --help")[1] and run("-hv") == run("--h")
    assert "\nConv\n" in run("-f ONNX --OP")[1]
    after_converting = run(BASE + "--info")[1]
    status, said = run("-f MNN --modelFile a.mnn --info")
    assert status == 0 and said in after_converting
    assert "[ x ]: dimensionFormat: NCHW, size: [ -1,64 ], type is float\nModel Outputs:\n[ y ]\n" in said


def test_an_unknown_operator_is_never_written_blindly(run):
    provider = ROOT / "examples/noisy_relu/noisy_relu.py"
    subprocess.run([sys.executable, provider.with_name("make_model.py"), "a.onnx"], check=True)
    assert run(BASE)[0] == 1
    status, said = run(BASE + "--allowCustomOp")
    assert status == 2 and "extra_op" in said and "Success" not in said
    assert main([*BASE.split(), "--allowCustomOp", "--provider", str(provider)]) == 0


@pytest.mark.parametrize(("share", "flags", "status"), [(0.005, "", 0), (0.02, "", 1), (0.02, "--thredhold 0.03", 0)])
def test_testdir_allows_a_share_of_the_largest_value(run, share, flags, status):
    x = np.linspace(-1, 1, 128).reshape(2, 64)
    y = x @ WEIGHT
    Path("data").mkdir()
    Path("data/input.json").write_text(json.dumps({"inputs": [{"name": "x", "shape": [2, 64]}], "outputs": ["y"]}))
    np.savetxt("data/x.txt", x.ravel())
    np.savetxt("data/y.txt", y.ravel() + share * np.abs(y).max())
    got, said = run(BASE + "--testdir data " + flags)
    assert (got, "TEST_SUCCESS" in said, "TESTERROR" in said) == (status, status == 0, status != 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads C++ objects of the Linux wheel")
def test_metadata_reaches_the_runtime(run):
    assert run(BASE + "--bizCode biz")[0] == 0
    subprocess.run([sys.executable, Path(__file__).with_name("runtime_metadata.py"), "a.mnn", "info.json"], check=True)
    properties, biz_code = json.loads(Path("info.json").read_text())
    assert properties.items() >= PROPERTIES.items() and biz_code == "biz"


def test_the_same_input_gives_the_same_bytes_in_any_process_and_place():
    text = """g (float[n,8,6,6] x, bool c) => (y, z) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w) b = Sigmoid (a) d = Mul (a, b) r = RandomNormalLike (d)
        y = If (c) <then_branch = t () => (t) { t = Sum (a, b, d, r) }, else_branch = e () => (e) { e = Max (r, d, b) }>
        s = Shape (d) f = Flatten (d) m = MatMul (f, v) k = Softmax (m) z = Gather <axis = 1> (k, s) }"""
    proto = model_of(text, weights={"w": (8, 8, 3, 3), "v": (288, 32)})
    onnx.helper.set_model_props(proto, PROPERTIES)
    children = {}
    for seed, name in enumerate(["a", "deep/er/b", "c d"]):
        Path(name).mkdir(parents=True)
        onnx.save(proto, f"{name}/{seed}.onnx")
        words = ["-f", "ONNX", "--modelFile", f"{name}/{seed}.onnx", "--MNNModel", output := f"{name}/out{seed}.mnn"]
        command = [sys.executable, "-m", "onnx2mnn", *words, "--weightQuantBits", "4", "--saveExternalData"]
        children[output] = subprocess.Popen(command, env=os.environ | {"PYTHONHASHSEED": str(seed + 1)})
    assert [child.wait() for child in children.values()] == [0, 0, 0]
    assert len({(Path(path).read_bytes(), Path(path + ".weight").read_bytes()) for path in children}) == 1
    assert read_model("a/out0.mnn").net.subgraphs
