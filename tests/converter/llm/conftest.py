import shutil
from pathlib import Path

import pytest

import onnx2mnn
from onnx2mnn.converter.io.child import Child, make_server_command
from tests.harness.wine import NO_TOKENIZERS, skip_under_wine

skip_under_wine(NO_TOKENIZERS)


@pytest.fixture(scope="session")
def engine_process():
    child = Child(make_server_command(Path(__file__).with_name("engine.py"), "Engine"))
    yield child
    child.stop()


@pytest.fixture
def engine(engine_process):
    """Calls a method of `engine.Engine`. One process serves all tests, until one of them crashes it."""
    if not engine_process.is_running:
        engine_process.start()
    return lambda method, *arguments: engine_process.call(method, *arguments, timeout=300)


@pytest.fixture(scope="session")
def plain_folder(tmp_path_factory):
    from tests.converter.llm.decoders import write_source

    root = tmp_path_factory.mktemp("plain")
    return onnx2mnn.convert_llm(write_source(root / "source", windows=(0,)), root / "out").path


@pytest.fixture
def folder(plain_folder, tmp_path):
    """A converted model, for a test to give another tokenizer or template."""
    return shutil.copytree(plain_folder, tmp_path / "folder")
