"""The plan: the format of each layer, as a file that can be read, edited and replayed."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnx2mnn.converter.budget.float_model import Layer
from onnx2mnn.converter.budget.formats import INT8, Format, blocks_of
from onnx2mnn.converter.io.toml_files import located, read_toml
from onnx2mnn.errors import printable
from onnx2mnn.option import need

FORMAT_VERSION = 1
_HEAD = """\
# How onnx2mnn stores each weight of one model. Replay it with: convert MODEL --inputs SAMPLES --plan THIS_FILE
# bits is from 2 to 8, or 16 for float16, or 32 for the weight as it is. block is a count of input channels that share
# a scale. symmetric stores no zero points. int8 runs the layer on the int8 kernel. Keep the layers and their order.
"""
_KEYS = {"node": str, "shape": list, "bits": int, "block": int, "symmetric": bool, "int8": bool}


class Plan(NamedTuple):
    model: str
    """A digest of the weights."""
    max_error: float | None
    int8: bool
    layers: Sequence[tuple[str, Format]]

    def text(self, layers: Iterable[Layer]) -> str:
        lines = [f"format = {FORMAT_VERSION}", f'model = "{self.model}"']
        lines += [f"max_error = {self.max_error!r}"] * (self.max_error is not None) + ["int8 = true"] * self.int8
        lines.append("layers = [")
        for layer, (node, form) in zip(layers, self.layers):
            fields = {"node": node, "shape": layer.shape, "bits": form.bits}
            fields |= {key: value for key, value in form._asdict().items() if value}
            pairs = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items())
            lines.append("    { " + ", ".join(pairs) + " },")
        return _HEAD + "\n".join([*lines, "]\n"])

    def choices(self, layers: Sequence[Layer]) -> dict[Layer, Format]:
        remedy = "search again without --plan, or convert that model with the options that the plan was made with"
        need(self.model == digest_of(layers), f"the plan is for another model, or for other weights; {remedy}")
        same = [node for node, _ in self.layers] == [printable(layer.node) for layer in layers]
        need(same, "the plan's layers are not those of the model, in their order; edit only their formats")
        for layer, (node, form) in zip(layers, self.layers):
            blocks = blocks_of(layer)
            allowed = f"one of {', '.join(map(str, blocks))}" if blocks else "left out"
            need(form.block is None or form.block in blocks, f"in the plan, the block of {node} must be {allowed}")
        return {layer: form for layer, (_, form) in zip(layers, self.layers)}


def plan_of(choices: Mapping[Layer, Format], max_error: float | None, int8: bool) -> Plan:
    return Plan(digest_of(choices), max_error, int8, [(printable(x.node), form) for x, form in choices.items()])


def digest_of(layers: Iterable[Layer]) -> str:
    return hashlib.sha256(repr([(layer.digest, layer.shape) for layer in layers]).encode()).hexdigest()


def read_plan(path: Path) -> Plan:
    with located(f"the plan {path}"):
        return _plan(read_toml(path, "write a plan with --save-plan"))


def _plan(top: dict[str, Any]) -> Plan:
    version = top.get("format")
    need(type(version) is int and "layers" in top, "it is not a plan; write one with --save-plan")
    need(version == FORMAT_VERSION, "this onnx2mnn reads only format = 1; for a later one, upgrade it")
    _check_keys(top, {"format": int, "model": str, "max_error": float, "int8": bool, "layers": list}, "")
    need(top.get("int8") or math.isfinite(top.get("max_error", math.nan)), "it needs max_error, or int8 = true")
    layers = [_layer(number, table, top.get("int8", False)) for number, table in enumerate(top["layers"], 1)]
    return Plan(top.get("model", ""), top.get("max_error"), top.get("int8", False), layers)


def _layer(number: int, table: Any, int8: bool) -> tuple[str, Format]:
    need(isinstance(table, dict) and {"node", "bits"} <= table.keys(), f"layer {number} needs a node and bits")
    _check_keys(table, _KEYS, where := f" of layer {number}")
    form = Format(**{key: table[key] for key in Format._fields if key in table})
    need(form.bits in (*range(2, 9), 16, 32), f"the bits{where} must be from 2 to 8, or 16, or 32")
    needs = "bits = 8, symmetric = true, no block, and int8 = true at the top"
    need(not form.int8 or (int8 and form == INT8), f"the int8 kernel{where} needs {needs}")
    return table["node"], form if form.is_coded else Format(form.bits)


def _check_keys(table: Mapping[str, Any], kinds: Mapping[str, type], where: str) -> None:
    words = {str: "text", list: "a list", int: "an integer", bool: "true or false", float: "a number such as 0.05"}
    for key, value in table.items():
        need(key in kinds, f"the key '{key}'{where} is unknown; there are {', '.join(kinds)}")
        need(type(value) is kinds[key], f"'{key}'{where} must be {words[kinds[key]]}")
