"""An option is declared once, and its flag, variable, check and cache key follow."""

import typing
from typing import Annotated, Literal, NamedTuple

import click
import pytest

from onnx2mnn import UsageError
from onnx2mnn.converter.api import ConvertOptions
from onnx2mnn.converter.batch.cache import select_set_options
from onnx2mnn.converter.cli.flags import make_flags
from onnx2mnn.converter.samples.settings import SampleSettings
from onnx2mnn.converter.verify.settings import Settings, VerifyOptions
from onnx2mnn.option import Option, fields_of, parse_options
from onnx2mnn.transforms.options import Options


class New(NamedTuple):
    tile_size: Annotated[int, Option("The size of a tile.")] = 4
    device: Annotated[Literal["cpu", "gpu"] | None, Option("Where it runs.", reach="command")] = None


@pytest.mark.parametrize(("keywords", "declaration"), [(ConvertOptions, Options), (VerifyOptions, Settings)])
def test_type_checkers_see_exactly_the_declared_options(keywords, declaration):
    declared = typing.get_type_hints(SampleSettings) | typing.get_type_hints(declaration)
    assert typing.get_type_hints(keywords) == {name: declared[name] for name in fields_of(declaration)}


def test_a_new_option_has_a_flag_and_a_variable(monkeypatch):
    command = click.command()(make_flags(New)(lambda **given: given))
    assert command.main(["--tile-size=8", "--device=gpu"], standalone_mode=False) == {"tile_size": 8, "device": "gpu"}
    monkeypatch.setenv("ONNX2MNN_TILE_SIZE", "2")
    monkeypatch.setenv("ONNX2MNN_DEVICE", "gpu")
    assert command.main([], standalone_mode=False) == {"tile_size": 2, "device": None}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tile_size": "8"}, "tile_size must be an integer"),
        ({"tile_size": None}, "tile_size must be an integer"),
        ({"device": "npu"}, "device must be 'cpu' or 'gpu'"),
        ({"tilesize": 8}, "did you mean 'tile_size'"),
    ],
)
def test_a_new_option_is_checked_by_its_type(given, message):
    with pytest.raises(UsageError, match=message):
        parse_options(New, given)


def test_a_new_option_changes_a_cache_key_only_when_it_is_set():
    assert (select_set_options(New()), select_set_options(New(tile_size=8))) == ({}, {"tile_size": 8})
