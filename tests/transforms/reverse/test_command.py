import random

import numpy as np
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import Layout, UnaryKind
from onnx2mnn.schema.net import Extra, Net, Op
from onnx2mnn.schema.writer import to_bytes
from tests.support import model_of
from tests.transforms.reverse.support import round_trip
from tests.transforms.reverse.test_values import DENSE, DENSE_WEIGHTS, LOOP


@pytest.fixture
def converted(tmp_path):
    return onnx2mnn.convert(model_of(DENSE, weights=DENSE_WEIGHTS), tmp_path / "model.mnn").path


def file_of(folder, *ops):
    """Each op reads the input, and has an output of its own."""
    fed = Op(type="Input", main=params.Input(dims=[2, 3], layout=Layout.NCHW), outputs=[0])
    listed = [Op(type=kind, main=main, name=f"op{k}", inputs=[0], outputs=[k]) for k, (kind, main) in enumerate(ops, 1)]
    (folder / "model.mnn").write_bytes(to_bytes(Net(ops=[fed, *listed], tensors=list("xabcd")[: len(ops) + 1])))
    return folder / "model.mnn"


def test_it_writes_beside_the_model_and_verifies(converted, capsys):
    assert main(["to-onnx", str(converted), "--verify"]) == 0
    assert "model.onnx" in capsys.readouterr().out
    assert onnx.load(converted.with_suffix(".onnx")).opset_import[0].version == 21


def test_an_existing_model_is_replaced_only_if_it_is_named(converted, capsys):
    original = converted.with_suffix(".onnx")
    original.write_bytes(b"the original")
    assert main(["to-onnx", str(converted)]) == 2
    assert "-o" in capsys.readouterr().err and original.read_bytes() == b"the original"
    assert main(["to-onnx", str(converted), "-o", str(original)]) == 0
    onnx.checker.check_model(original)
    assert main(["to-onnx", str(converted), "-o", str(converted)]) == 2


@pytest.mark.parametrize("opset", [13, 29, "21", True])
def test_other_opsets_are_refused(converted, opset):
    with pytest.raises(onnx2mnn.UsageError, match="14 to 28"):
        onnx2mnn.to_onnx(converted, opset=opset)


def test_the_opset_rises_unless_it_was_asked_for(tmp_path):
    text = "g (float[3] x) => (int32[3] y) { y = BitCast <to = 6> (x) }"
    model = model_of(text, 26)
    model.ir_version = 13
    assert round_trip(tmp_path, model).opset_import[0].version == 26
    with pytest.raises(onnx2mnn.RefusedError, match="BitCast needs opset 26"):
        onnx2mnn.to_onnx(tmp_path / "model.mnn", opset=21)


def test_every_problem_is_named_and_nothing_is_written(tmp_path):
    ops = ("Plugin", Extra(type="Warp")), ("UnaryOp", params.Unary(kind=UnaryKind.ERFINV)), ("Softmax", None)
    with pytest.raises(onnx2mnn.RefusedError) as refused:
        onnx2mnn.to_onnx(file_of(tmp_path, *ops))
    found = [(problem.operator, problem.node, problem.reason) for problem in refused.value.problems]
    assert found == [
        ("Plugin", "op1", "unknown-operator"),
        ("UnaryOp", "op2", "attribute"),
        ("Softmax", "op3", "invalid"),
    ]
    assert "Warp" in str(refused.value) and "ERFINV" in str(refused.value)
    assert [path.name for path in tmp_path.iterdir()] == ["model.mnn"]


def test_weights_go_beside_a_model_that_would_be_too_large(converted, monkeypatch):
    inline = onnx.load(onnx2mnn.to_onnx(converted, converted.with_name("small.onnx")).path)
    monkeypatch.setattr("onnx2mnn.converter.to_onnx.limits", type("Small", (), {"MAX_FILE_BYTES": 2000}))
    done = onnx2mnn.to_onnx(converted)
    assert [path.name for path in done.files] == ["model.onnx", "model.onnx.weight"]
    assert done.path.stat().st_size < 2000
    onnx.checker.check_model(done.path, full_check=True)
    for got, want in zip(onnx.load(done.path).graph.initializer, inline.graph.initializer, strict=True):
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(got), onnx.numpy_helper.to_array(want))


def test_missing_weights_are_reported(tmp_path):
    done = onnx2mnn.convert(model_of(DENSE, weights=DENSE_WEIGHTS), tmp_path / "model.mnn", external_weights=True)
    done.files[1].unlink()
    with pytest.raises(onnx2mnn.BadFileError, match=r"model\.mnn\.weight is missing"):
        onnx2mnn.to_onnx(done.path)


@pytest.mark.parametrize(
    ("text", "weights"), [(DENSE, {"w": (32, 16), "c": (16,)}), (LOOP, None)], ids=["dense", "loop"]
)
def test_a_damaged_file_gives_one_of_our_errors_or_a_model(text, weights, tmp_path):
    path = onnx2mnn.convert(model_of(text, weights=weights), tmp_path / "model.mnn", weight_bits=4).path
    whole, rng, errors = path.read_bytes(), random.Random(0), 0
    for _ in range(200):
        data = bytearray(whole)
        for _ in range(2):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            onnx.load(onnx2mnn.to_onnx(path, tmp_path / "back.onnx").path)
        except (onnx2mnn.BadFileError, onnx2mnn.RefusedError):
            errors += 1
    assert errors
