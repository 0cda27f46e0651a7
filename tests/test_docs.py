"""The examples in the README and the manual run, and their links lead somewhere.

A page's examples run in order, in a folder that holds `examples/`, `model.onnx` with its `model.mnn` and `data.npz`,
`models/`, and a tiny language model in `smollm2/` with a `text.txt`. Shell lines that install or measure
something are left out.
"""

import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.converter.batch.planning import plan_jobs
from onnx2mnn.converter.cli import main
from tests import ROOT
from tests.harness.wine import NO_TOKENIZERS, skip_under_wine

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page):
    return FENCE.findall(page.read_text("utf-8"))


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def commands(block):
    """The README's set-up lines call the programs of the environment that they make; here those are our own."""
    for line in block.replace("\\\n", " ").splitlines():
        for command in line.split(" && "):
            words = shlex.split(command.removeprefix(".venv/bin/"), comments=True)
            if words[:1] == ["onnx2mnn"] or " ".join(words).startswith("python examples/"):
                yield words


def has_examples(page):
    return any(kind == "python" or (kind == "sh" and any(commands(block))) for kind, block in blocks(page))


def run(program, *arguments):
    if program == "onnx2mnn":
        words = [sys.executable if pair == ("--", "python") else pair[1] for pair in zip(["", *arguments], arguments)]
        assert main(words) == 0, shlex.join(arguments)
    else:
        with mock.patch.object(sys, "argv", list(arguments)):
            runpy.run_path(arguments[0], run_name="__main__")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    run("python", "examples/make_model.py", "model.onnx")
    onnx2mnn.convert("model.onnx")
    np.savez("data.npz", image=np.random.default_rng(0).random((1, 3, 32, 32), np.float32))
    os.mkdir("models")
    shutil.copy("model.onnx", "models/detector.onnx")


def write_language_model():
    skip_under_wine(NO_TOKENIZERS)
    from onnx2mnn.converter.llm.verification.probes import PROSE
    from tests.converter.llm.decoders import write_source
    from tests.converter.llm.test_embedders import write_embedder
    from tests.converter.llm.test_vision import write_vision

    write_source(Path("smollm2"), windows=(0,))
    write_embedder(Path("minilm"), {})
    write_vision(Path("SmolVLM-256M-Instruct"))
    Path("text.txt").write_text(PROSE, "utf-8")


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, folder):
    names = {"__name__": "example"}
    if any("smollm2" in block for kind, block in blocks(page) if kind in ("sh", "python")):
        write_language_model()
    for kind, block in blocks(page):
        if kind == "python":
            exec(compile(block, page.name, "exec"), names)
        for words in commands(block) if kind == "sh" else ():
            run(*words)


def test_the_manifest_of_the_manual_is_valid(folder):
    (manifest,) = (block for kind, block in blocks(ROOT / "docs" / "batch.md") if kind == "toml")
    Path("all.toml").write_text(manifest)
    jobs = plan_jobs([Path("all.toml")], Path("out"), {})
    assert [(job.target, job.options.fp16) for job in jobs] == [
        ("models/detector.mnn", True),
        ("small/detector.mnn", False),
    ]


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []
