"""Finds the input shapes that MNNConvert's --inputConfigFile, --batch and --saveStaticModel ask for."""

from __future__ import annotations

from pathlib import Path

from onnx2mnn.converter.load import load
from onnx2mnn.converter.load.graphs import list_required_inputs
from onnx2mnn.errors import UsageError, did_you_mean, printable
from onnx2mnn.onnx_graphs import read_declared_dims
from onnx2mnn.option import need

_KEYS = ("input_size", "input_names", "input_dims")


def find_fixed_shapes(model: Path, config: str | None, batch: int, static: bool) -> dict[str, list[int]]:
    shapes = {} if config is None else _read_config(config)
    for name, declared in _read_declared_shapes(model).items() if batch or static else ():
        shape = shapes.get(name, declared)
        if batch and shape and shape[0] < 0:
            shape = shapes[name] = [batch, *shape[1:]]
        cause = f"--saveStaticModel needs fixed shapes, and the input {name} has none"
        need(not static or (shape is not None and -1 not in shape), f"{cause}; give its sizes in an --inputConfigFile")
    return shapes


def _read_declared_shapes(model: Path) -> dict[str, list[int] | None]:
    with load(model) as loaded:
        inputs = list_required_inputs(loaded.proto.graph)
        declared = {info.name: read_declared_dims(info) for info in inputs if info.type.HasField("tensor_type")}
    return {
        name: None if dims is None else [dim if isinstance(dim, int) else -1 for dim in dims]
        for name, dims in declared.items()
    }


def _read_config(path: str) -> dict[str, list[int]]:
    try:
        entries = _parse_entries(Path(path).read_text("utf-8-sig"))
        names, sizes = ([item.strip() for item in entries[key].split(",")] for key in _KEYS[1:])
        shapes = [[int(size) for size in text.split("x")] for text in sizes]
        if not len(set(names)) == len(names) == len(shapes) == int(entries.get("input_size", len(names))):
            raise ValueError("it must have one shape for each name, and as many as input_size says")
    except OSError as error:
        raise UsageError(printable(f"cannot read {path}: {error.strerror or error}")) from None
    except (KeyError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        form = "'input_names = a,b' and 'input_dims = 1x3x224x224,1x10'"
        raise UsageError(printable(f"cannot use {path}: {cause}; it takes the lines {form}")) from None
    return dict(zip(names, shapes))


def _parse_entries(text: str) -> dict[str, str]:
    entries = {}
    for line in filter(None, (line.partition("#")[0].strip() for line in text.splitlines())):
        key, _, value = map(str.strip, line.partition("="))
        if key not in _KEYS:
            raise ValueError(f"there is no key '{key[:80]}'{did_you_mean(key[:80], _KEYS).rstrip('?')}")
        entries[key] = value
    return entries
