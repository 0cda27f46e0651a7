"""The command line: flags, their environment variables, and exit statuses."""

import json
from pathlib import Path

import click
import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import cli, main
from tests.support import model_of


def parameters(command):
    return cli.get_command(None, command).params


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, node in {"relu": "Relu", "neg": "Neg", "unknown": "Nonesuch"}.items():
        onnx.save(model_of(f"g (float[n,8] x) => (float[n,8] y) {{ y = {node} (x) }}"), f"{name}.onnx")


@pytest.mark.parametrize("command", cli.list_commands(None))
def test_every_flag_has_help(command):
    assert [p.name for p in parameters(command) if isinstance(p, click.Option) and not p.help] == []


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ({"input-shape": "x=2,8", "outputs": "y"}, {"input_shapes": {"x": [2, 8]}, "outputs": ["y"]}),
        ({"random": "seed-input", "fast-math": None}, {"random": "seed-input", "fast_math": True}),
        ({"fp16": None, "external-weights": None}, {"fp16": True, "external_weights": True}),
        ({"weight-bits": "4", "weight-block": "32"}, {"weight_bits": 4, "weight_block": 32}),
        ({"target-version": "3.0", "biz-code": "shop"}, {"target_version": "3.0", "biz_code": "shop"}),
    ],
)
def test_a_flag_its_variable_and_its_keyword_write_the_same_file(flags, keywords, monkeypatch):
    wanted = onnx2mnn.convert("relu.onnx", "keywords.mnn", **keywords).path
    assert json.dumps(onnx2mnn.inspect(wanted)["options"]) == json.dumps(keywords)
    words = [f"--{name}={value}" if value else f"--{name}" for name, value in flags.items()]
    assert main(["convert", "relu.onnx", "-o", "flags.mnn", *words]) == 0
    for name, value in flags.items():
        monkeypatch.setenv("ONNX2MNN_" + name.upper().replace("-", "_"), value or "1")
    assert main(["convert", "relu.onnx", "-o", "variables.mnn"]) == 0
    assert Path("flags.mnn").read_bytes() == Path("variables.mnn").read_bytes() == wanted.read_bytes()


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("--version", 0),
        ("convert relu.onnx --debug", 0),
        ("convert unknown.onnx", 1),
        ("convert absent.onnx", 2),
        ("convert relu.onnx --weight-bits 9", 2),
        ("convert relu.onnx --rtol 1", 2),
        ("check relu.onnx", 0),
        ("check unknown.onnx --json", 1),
        ("verify relu.onnx relu.mnn", 0),
        ("verify neg.onnx relu.mnn", 1),
        ("verify relu.onnx relu.mnn --runs 0", 2),
        ("verify unknown.onnx relu.mnn", 3),
        ("to-onnx relu.mnn -o back.onnx", 0),
        ("to-onnx relu.onnx -o back.onnx", 1),
        ("-f ONNX --modelFile relu.onnx --MNNModel other.mnn", 0),
        ("-f ONNX --modelFile unknown.onnx --MNNModel other.mnn", 1),
        ("-f TF --modelFile relu.onnx --MNNModel other.mnn", 2),
        ("nonesuch", 2),
    ],
)
def test_the_exit_statuses(line, status, monkeypatch):
    monkeypatch.setenv("ONNX2MNN_ONNX_ENGINE", "reference")
    monkeypatch.setenv("ONNX2MNN_MNN_ENGINE", "reference")
    onnx2mnn.convert("relu.onnx")
    assert main(line.split()) == status
