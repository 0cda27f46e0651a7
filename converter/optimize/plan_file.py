"""Reads and writes a plan's file, which has the format of each layer and can be edited and replayed."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from onnx2mnn.converter.io.toml_files import locate_errors, read_toml
from onnx2mnn.converter.optimize.bit_widths.float_model import WeightLayer
from onnx2mnn.converter.optimize.bit_widths.formats import list_blocks
from onnx2mnn.errors import printable
from onnx2mnn.option import need
from onnx2mnn.transforms.backend.plan import INT8, WeightFormat

FORMAT_VERSION = 1
_HEAD = """\
# How onnx2mnn stores each weight of one model. Replay it with: convert MODEL --inputs SAMPLES --plan THIS_FILE
# bits is from 2 to 8, or 16 for float16, or 32 for the weight as it is. block is a count of input channels that share
# a scale. symmetric stores no zero points. int8 runs the layer on the int8 kernel. Keep the layers and their order.
"""
_KEYS = {"node": str, "shape": list, "bits": int, "block": int, "symmetric": bool, "int8": bool}


class PlanRow(NamedTuple):
    """Holds one layer of a saved plan."""

    node: str
    shape: tuple[int, ...]
    form: WeightFormat


class PlanFile(NamedTuple):
    """Holds a saved plan. It has the formats alone, so replaying it rounds the weights on the samples again."""

    model: str
    """A digest of the weights."""
    max_error: float | None
    int8: bool
    layers: Sequence[PlanRow]

    def to_toml(self) -> str:
        top = {"format": FORMAT_VERSION, "model": self.model, "max_error": self.max_error, "int8": self.int8}
        rows = [  # the library would give each layer a table of ten lines
            f"    {{ {_format_pairs({'node': node})}, shape = {list(shape)}, {_format_pairs(form._asdict())} }},\n"
            for node, shape, form in self.layers
        ]
        return f"{_HEAD}{tomli_w.dumps(_drop_defaults(top))}layers = [\n{''.join(rows)}]\n"

    def match(self, weights: Sequence[WeightLayer]) -> dict[WeightLayer, WeightFormat]:
        """Return the format of each of the model's layers that the plan lists, and that can still be rounded.

        Which weights a pass keeps from being rounded differs between releases, so the plan may list more or fewer.
        """
        layers = [layer for layer in weights if layer.sites]
        if self.model != hash_layers(layers):
            waiting = iter(weights)
            found = (next((x for x in waiting if (printable(x.node), x.shape) == row[:2]), None) for row in self.layers)
            layers = list(filter(None, found))
        remedy = "search again without --plan, or convert that model with the options that the plan was made with"
        need(self.model == hash_layers(layers), f"the plan is for another model, or for other weights; {remedy}")
        same = [row.node for row in self.layers] == [printable(layer.node) for layer in layers]
        need(same, "the plan's layers are not those of the model, in their order; edit only their formats")
        choices = {layer: row.form for layer, row in zip(layers, self.layers) if layer.sites}
        for layer, form in choices.items():
            blocks = list_blocks(layer)
            allowed = f"one of {', '.join(map(str, blocks))}" if blocks else "left out"
            need(form.block in (None, *blocks), f"in the plan, the block of {layer.node} must be {allowed}")
        return choices


def _format_pairs(table: Mapping[str, Any]) -> str:
    return tomli_w.dumps(_drop_defaults(table)).strip().replace("\n", ", ")


def _drop_defaults(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None and value is not False}


def make_plan_file(choices: Mapping[WeightLayer, WeightFormat], max_error: float | None, int8: bool) -> PlanFile:
    rows = [PlanRow(printable(layer.node), layer.shape, form) for layer, form in choices.items()]
    return PlanFile(hash_layers(choices), max_error, int8, rows)


def hash_layers(layers: Iterable[WeightLayer]) -> str:
    return hashlib.sha256(repr([(layer.digest, layer.shape) for layer in layers]).encode()).hexdigest()


def read_plan(path: Path) -> PlanFile:
    with locate_errors(f"the plan {path}"):
        return _parse_plan(read_toml(path, "write a plan with --save-plan"))


def _parse_plan(top: dict[str, Any]) -> PlanFile:
    version = top.get("format")
    need(type(version) is int and "layers" in top, "it is not a plan; write one with --save-plan")
    need(version == FORMAT_VERSION, "this onnx2mnn reads only format = 1; for a later one, upgrade it")
    _check_keys(top, {"format": int, "model": str, "max_error": float, "int8": bool, "layers": list}, "")
    need(top.get("int8") or math.isfinite(top.get("max_error", math.nan)), "it needs max_error, or int8 = true")
    layers = [_parse_layer(number, table, top.get("int8", False)) for number, table in enumerate(top["layers"], 1)]
    return PlanFile(top.get("model", ""), top.get("max_error"), top.get("int8", False), layers)


def _parse_layer(number: int, table: Any, int8: bool) -> PlanRow:
    need(isinstance(table, dict) and {"node", "bits"} <= table.keys(), f"layer {number} needs a node and bits")
    _check_keys(table, _KEYS, where := f" of layer {number}")
    form = WeightFormat(**{key: table[key] for key in WeightFormat._fields if key in table})
    need(form.bits in (*range(2, 9), 16, 32), f"the bits{where} must be from 2 to 8, or 16, or 32")
    needs = "bits = 8, symmetric = true, no block, and int8 = true at the top"
    need(not form.int8 or (int8 and form == INT8), f"the int8 kernel{where} needs {needs}")
    return PlanRow(table["node"], tuple(table.get("shape", ())), form if form.code_bits else WeightFormat(form.bits))


def _check_keys(table: Mapping[str, Any], kinds: Mapping[str, type], where: str) -> None:
    words = {str: "text", list: "a list", int: "an integer", bool: "true or false", float: "a number such as 0.05"}
    for key, value in table.items():
        need(key in kinds, f"the key '{key}'{where} is unknown; there are {', '.join(kinds)}")
        need(type(value) is kinds[key], f"'{key}'{where} must be {words[kinds[key]]}")
