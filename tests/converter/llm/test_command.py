"""`onnx2mnn llm`: its sources, its output folder and `--verify`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import onnx2mnn
from onnx2mnn.converter.cli import main
from onnx2mnn.converter.io import folders
from onnx2mnn.converter.llm import api
from onnx2mnn.converter.llm.verification.probes import PROSE
from onnx2mnn.converter.providers.loading import Providers
from tests.converter.llm.decoders import to_float16, write_source
from tests.converter.llm.support import Reference, edit_json, read_json
from tests.converter.llm.vocabularies import CHATML, in_style, save


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_source(tmp_path / "source", windows=(0,))


def llm(*flags, source="source", out="out"):
    return main(["llm", source, "-o", out, *flags])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_converts_and_verifies(source, capsys):
    assert llm("--verify") == 0
    said = capsys.readouterr().out
    assert "wrote out: 1 layer," in said and "PASS" in said and "128 positions: within" in said


def test_a_quantised_folder_is_reported_by_its_divergence(source, tmp_path):
    (tmp_path / "text.txt").write_text(PROSE, "utf-8-sig", newline="\r\n")
    done = onnx2mnn.convert_llm(source, "out", weight_bits=8, inputs="text.txt", verify=True)
    found = done.verification
    assert found.ok and 0 < found.kl_divergence < 1e-3 and found.top1_agreement > 0.9
    assert "KL divergence" in found.summary() and "top-1 agreement" in found.summary()
    assert sorted(done.files) == sorted(done.path.iterdir()) and done.bytes == sum(
        map(len, contents(done.path).values())
    )


def test_verify_allows_for_the_rounding_of_a_float16_model_and_no_more(tmp_path):
    checks = {}
    for name, scale in ("right", 8.0), ("other", 9.0):
        to_float16(write_source(tmp_path / name, scale=scale) / "model.onnx")
        _, checks[name] = api.write_llm(
            tmp_path / name, tmp_path / "out", None, Providers(), True, print, weight_bits=None
        )
        found = checks["right"](print)
        assert found.failures == (("the logits are off by more than 0.05",) if name == "other" else ())


def test_verify_finds_each_kind_of_fault(source, tmp_path):
    _, check = api.write_llm(source, "out", None, Providers(), True, print, weight_bits=None)
    other = write_source(tmp_path / "other", in_style("llama3"), CHATML + "!", windows=(5,))
    shutil.copytree(onnx2mnn.convert_llm(other, "other-out").path, "out", dirs_exist_ok=True)
    assert "not as many" in check(print).summary()
    shutil.copytree(
        onnx2mnn.convert_llm(write_source(tmp_path / "third", None, "!", scale=0.3, windows=(0,)), "third-out").path,
        "out",
        dirs_exist_ok=True,
    )
    shutil.copy("other-out/tokenizer.mtok", "out")
    said = check(print).summary()
    assert all(
        part in said for part in ("FAIL", "the tokens of", "is decoded as", "chat template gives", "logits are off")
    )


def test_every_layout_of_the_source_gives_the_same_folder(source, tmp_path):
    assert llm(out="first") == 0
    (source / "onnx").mkdir()
    (source / "model.onnx").rename(source / "onnx" / "model.onnx")
    (source / "onnx" / "model_q4.onnx").write_text("another variant")
    (source / "chat_template.jinja").write_text(CHATML, "utf-8-sig", newline="\r\n")
    edit_json(source / "tokenizer_config.json", chat_template=None, eos_token={"content": "</s>"})
    for path in source.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert llm() == llm(source="source/onnx/model.onnx", out="named") == 0
    assert contents(tmp_path / "first") == contents(tmp_path / "out") == contents(tmp_path / "named")


def test_the_folder_of_onnxruntime_genai_gives_the_same(source, tmp_path):
    edit_json(source / "config.json", eos_token_id=[0, 5], max_position_embeddings=200)
    edit_json(source / "generation_config.json", do_sample=True, top_k=3)
    assert llm(out="first") == 0
    for name in "config.json", "generation_config.json":
        (source / name).unlink()
    (source / "model.onnx").rename(source / "built.onnx")
    (source / "another.onnx").touch()
    model = {"context_length": 200, "vocab_size": 600, "eos_token_id": [0, 5], "decoder": {"filename": "built.onnx"}}
    edit_json(source / "genai_config.json", model=model, search={"do_sample": True, "top_k": 3})
    assert llm() == 0 and contents(tmp_path / "first") == contents(tmp_path / "out")


def test_verify_takes_the_bundled_executor_for_what_onnxruntime_cannot_run(source, capsys):
    model = onnx.load(source / "model.onnx")
    model.ir_version = 99
    onnx.save(model, source / "model.onnx")
    with pytest.raises(Exception, match="IR version"):
        Reference(source)
    assert llm("--verify") == 0 and "128 positions" in capsys.readouterr().out


def test_a_number_may_be_quoted_or_a_whole_float(source, tmp_path):
    for out, (context, stop, flag, most, heat) in dict(
        a=(200, 5, True, 3, 0.5), b=("200", 5.0, "true", " 3.0", "0.5")
    ).items():
        edit_json(source / "config.json", max_position_embeddings=context, eos_token_id=[stop])
        edit_json(source / "generation_config.json", do_sample=flag, top_k=most, temperature=heat)
        assert llm(out=out) == 0
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert {"max_all_tokens": 200, "top_k": 3, "temperature": 0.5}.items() <= read_json(
        tmp_path / "b/config.json"
    ).items()


@pytest.mark.parametrize(
    ("file", "key", "value", "wanted"),
    [
        ("config.json", "max_position_embeddings", 200.5, "a whole number"),
        ("config.json", "eos_token_id", ["</s>"], "a number"),
        ("config.json", "text_config", 3, "an object"),
        ("generation_config.json", "temperature", "NaN", "a number"),
        ("generation_config.json", "top_k", True, "a number"),
        ("generation_config.json", "do_sample", "perhaps", "true or false"),
    ],
)
def test_a_setting_that_cannot_be_read_is_refused(file, key, value, wanted, source, capsys):
    edit_json(source / file, **{key: value})
    assert llm() == 1
    said = capsys.readouterr().err
    assert f"{file}: '{key}' is " in said and f"must be {wanted}" in said


def test_a_model_without_a_template_takes_prompts_as_they_are(source, tmp_path):
    save(source, in_style("gpt2"), None)
    assert llm() == 0
    assert read_json(tmp_path / "out" / "config.json")["use_template"] is False


@pytest.mark.parametrize("name", ["model.onnx", "tokenizer.json", "tokenizer_config.json", "config.json"])
@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_bad_file_is_named(name, fault, source, capsys):
    (source / name).unlink() if fault == "missing" else (source / name).write_text('{"cut short')
    assert llm() == 1
    assert name in capsys.readouterr().err and os.listdir() == ["source"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--weight-bits", "5"], 2, "must be 8 or 4"),
        (["--target-version", "3.5"], 2, "oldest target_version for a language model is 3.6.0"),
        (["--weight-bits", "4", "--inputs", "short.txt", "--no-calibrate"], 2, "let it calibrate"),
        (["--inputs", "short.txt"], 2, "need weight_bits"),
        (["--weight-bits", "4", "--inputs", "short.txt"], 2, "tokens; give a text of"),
        (["--weight-bits", "4", "--inputs", "absent.txt"], 1, "cannot read absent.txt"),
        (["--weight-bits", "4", "--inputs", "source/model.onnx"], 1, "not UTF-8"),
        (["-o", "short.txt"], 2, "is a file"),
        (["-o", "."], 2, "current folder"),
        (["-o", "source"], 2, "which onnx2mnn did not write"),
    ],
)
def test_bad_usage(flags, status, message, source, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("Hi")
    before = contents(source)
    assert llm(*flags) == status
    assert message in capsys.readouterr().err
    assert (sorted(os.listdir()), contents(source)) == (["short.txt", "source"], before)


def test_the_faults_of_model_and_tokenizer_come_together(tmp_path):
    source = write_source(tmp_path / "source", template="{{ messages | title }}", fault="softcap")
    with pytest.raises(onnx2mnn.RefusedError, match=r"(?s)2 nodes, first Tanh.*the filter title"):
        onnx2mnn.convert_llm(source, tmp_path / "out")


def test_a_tokenizer_of_another_model_is_refused(source, capsys):
    save(source, in_style("gemma"))
    assert llm() == 1
    assert "embeddings for 600 tokens" in capsys.readouterr().err


def test_only_our_own_folder_is_replaced(source, tmp_path, capsys):
    out = tmp_path / "out"
    out.mkdir()
    assert llm() == 0
    (out / ".DS_Store").touch()
    assert llm("--weight-bits", "8") == 0
    assert sorted(contents(out)) == read_json(out / "llm_config.json")["onnx2mnn"]["files"]
    (out / "notes.txt").touch()
    before = contents(out)
    assert llm() == 2 and "holds notes.txt" in capsys.readouterr().err and contents(out) == before
    (out / "notes.txt").unlink()
    (out / "llm_config.json").write_text(json.dumps({"hidden_size": 64}))  # as MNN's own exporter leaves it
    assert llm() == 2


@pytest.mark.parametrize("failing", [0, 1])
def test_an_interrupted_swap_leaves_the_earlier_folder(failing, source, tmp_path, monkeypatch):
    assert llm() == 0
    before, calls, rename = contents(tmp_path / "out"), iter(range(9)), folders.rename

    def interrupted(*paths):
        if next(calls) == failing:
            raise KeyboardInterrupt
        rename(*paths)

    monkeypatch.setattr(folders, "rename", interrupted)
    assert llm("--weight-bits", "8") == 130
    assert (contents(tmp_path / "out"), sorted(os.listdir())) == (before, ["out", "source"])


def test_the_next_run_undoes_a_kill_in_mid_swap(source, tmp_path):
    assert llm() == 0
    before = contents(tmp_path / "out")
    (tmp_path / ".out.onnx2mnn-tmp" / "v1-new-folder").mkdir(parents=True)
    (tmp_path / "out").rename(tmp_path / ".out.onnx2mnn-tmp" / "v1-old-folder")
    (source / "model.onnx").write_text("damaged")
    assert llm() == 1
    assert (contents(tmp_path / "out"), sorted(os.listdir())) == (before, ["out", "source"])


def test_it_needs_neither_pytorch_nor_an_engine(source):
    barred = "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'MNN', 'onnxruntime']))"
    script = f"import sys; {barred}; import onnx2mnn; onnx2mnn.convert_llm('source', 'out')"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_it_takes_the_block_and_the_providers_of_convert(source, tmp_path):
    model = onnx.load(source / "model.onnx")
    (node, *_) = (node for node in model.graph.node if node.op_type == "Add")
    node.op_type = "Plus"
    onnx.save(model, source / "other.onnx")
    (tmp_path / "plus.py").write_text(
        "from onnx2mnn.provider import operator\n"
        "op = operator('Plus', inputs={'x': None, 'z': None}, reference=lambda x, z: x + z)(lambda b, x, z: x + z)"
    )
    usual, fine = (
        onnx2mnn.convert_llm(
            source, f"blocks-{block}", weight_bits=4, weight_block=block, calibrate=False, verify=block == 32
        )
        for block in (64, 32)
    )
    assert fine.bytes > usual.bytes and fine.verification.ok
    flags = ["llm", str(source / "other.onnx"), "-o", "out", "--weight-bits=4", "--weight-block=32", "--no-calibrate"]
    assert main(flags) == 1 and main([*flags, "--provider", str(tmp_path / "plus.py")]) == 0
    assert Path("out/llm.mnn.weight").read_bytes() == (fine.path / "llm.mnn.weight").read_bytes()
