"""Reads and writes a plan's file, which has each layer's format and the repairs for half precision."""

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
from onnx2mnn.converter.optimize.half.repairs import Float32Node, Repairs, ScaledValue
from onnx2mnn.errors import printable
from onnx2mnn.option import need
from onnx2mnn.schema.metadata import MAX_EXPONENT
from onnx2mnn.transforms.backend.plan import INT8, WeightFormat
from onnx2mnn.transforms.options import Options, check_options

FORMAT_VERSION = 2
"""Version 2 adds the table `half`. A plan without it is written as version 1, which earlier releases read."""
_HEAD = """\
# How onnx2mnn stores each weight of one model. Replay it with: convert MODEL --inputs SAMPLES --plan THIS_FILE
# bits is from 2 to 8, or 16 for float16, or 32 for the weight as it is. block is a count of input channels that share
# a scale. symmetric stores no zero points. int8 runs the layer on the int8 kernel. Keep the layers and their order.
"""
_HALF_HEAD = """\
# The repairs for --target arm-fp16. Replay them with: convert MODEL --inputs SAMPLES --plan THIS_FILE
# float32 lists the nodes that stay in float32; without results and stored, the whole node does. scaled lists the values
# that are divided by two to the exponent. steps_recurrent runs LSTM, GRU and RNN layers step by step.
"""
_TOP_KEYS = {"format": int, "model": str, "max_error": float, "int8": bool, "layers": list, "half": dict}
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
    repairs: Repairs | None = None

    @property
    def has_widths(self) -> bool:
        return self.max_error is not None or self.int8

    def to_toml(self) -> str:
        top: dict[str, Any] = {"format": FORMAT_VERSION if self.repairs else 1}
        if self.has_widths:
            top |= {"model": self.model, "max_error": self.max_error, "int8": self.int8}
        text = tomli_w.dumps(_drop_defaults(top))
        if self.has_widths:
            rows = [{"node": node, "shape": shape, **form._asdict()} for node, shape, form in self.layers]
            text = _HEAD + text + _format_rows("layers", rows)
        if self.repairs:
            text += f"\n{_HALF_HEAD}[half]\n{tomli_w.dumps({'steps_recurrent': self.repairs.steps_recurrent})}"
            text += _format_rows("scaled", [row._asdict() for row in self.repairs.scaled])
            text += _format_rows("float32", [row._asdict() for row in self.repairs.float32])
        return text

    def complete(self, options: Options) -> Options:
        """Return the options with the budget and the target that the plan was made for."""
        own: dict[str, Any] = {}
        if self.has_widths:
            need(not options.has_fixed_width, "a plan chooses the widths; leave out fp16 and weight_bits")
            agrees = options.max_error in (None, self.max_error) and options.int8 <= self.int8
            need(
                agrees, "the plan was made with another max_error or int8; leave those out, or search again without it"
            )
            own = {"max_error": self.max_error, "int8": self.int8}
        if self.repairs:
            need(options.target in (None, "arm-fp16"), "the plan is for the target arm-fp16; delete its table 'half'")
            own["target"] = "arm-fp16"
        return check_options(options._asdict() | own)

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


def _format_rows(name: str, rows: Iterable[Mapping[str, Any]]) -> str:
    """Write a list of tables with a line for each. The library would give each a line for every number."""
    lines = (", ".join(map(_format_pair, _drop_defaults(row).items())) for row in rows)
    return f"{name} = [\n" + "".join(f"    {{ {line} }},\n" for line in lines) + "]\n"


def _format_pair(pair: tuple[str, Any]) -> str:
    key, value = pair
    return f"{key} = {list(value)}" if isinstance(value, list | tuple) else tomli_w.dumps({key: value}).strip()


def _drop_defaults(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None and value is not False and value != []}


def make_plan_file(choices: Mapping[WeightLayer, WeightFormat], options: Options, repairs: Repairs | None) -> PlanFile:
    rows = [PlanRow(printable(layer.node), layer.shape, form) for layer, form in choices.items()]
    return PlanFile(
        hash_layers(choices), options.max_error if options.is_calibrated else None, options.int8, rows, repairs
    )


def hash_layers(layers: Iterable[WeightLayer]) -> str:
    return hashlib.sha256(repr([(layer.digest, layer.shape) for layer in layers]).encode()).hexdigest()


def read_plan(path: Path) -> PlanFile:
    with locate_errors(f"the plan {path}"):
        return _parse_plan(read_toml(path, "write a plan with --save-plan"))


def _parse_plan(top: dict[str, Any]) -> PlanFile:
    version, int8 = top.get("format"), top.get("int8", False)
    need(type(version) is int and top.keys() & {"layers", "half"}, "it is not a plan; write one with --save-plan")
    need(version in (1, FORMAT_VERSION), "this onnx2mnn reads only format = 1 or 2; for a later one, upgrade it")
    _check_keys(top, _TOP_KEYS, "")
    has_budget = int8 or math.isfinite(top.get("max_error", math.nan))
    need(has_budget or "layers" not in top, "it needs max_error, or int8 = true")
    need("layers" in top or not (int8 or "max_error" in top), "it has max_error or int8, but no layers")
    layers = [_parse_layer(number, table, int8) for number, table in enumerate(top.get("layers", ()), 1)]
    repairs = _parse_repairs(top["half"]) if "half" in top else None
    return PlanFile(top.get("model", ""), top.get("max_error"), int8, layers, repairs)


def _parse_repairs(half: dict[str, Any]) -> Repairs:
    _check_keys(half, {"steps_recurrent": bool, "scaled": list, "float32": list}, " of half")
    for row in half.get("scaled", ()):
        is_whole = isinstance(row, dict) and row.keys() >= set(ScaledValue._fields)
        need(is_whole, "each entry of scaled needs a node, a value and an exponent")
        _check_keys(row, {"node": str, "value": int, "exponent": int}, where := f" of {row['node']}")
        need(row["value"] >= 0, f"the value{where} must not be negative")
        need(0 < row["exponent"] <= MAX_EXPONENT, f"the exponent{where} must be from 1 to {MAX_EXPONENT}")
    for row in half.get("float32", ()):
        need(isinstance(row, dict) and "node" in row, 'each entry of float32 must be like { node = "name" }')
        _check_keys(row, {"node": str, "results": list, "stored": list}, where := f" of {row['node']}")
        numbers = [*row.get("results", ()), *row.get("stored", ())]
        need(all(type(number) is int for number in numbers), f"the lists{where} must hold integers")
    scaled = [ScaledValue(**row) for row in half.get("scaled", ())]
    return Repairs(half.get("steps_recurrent", False), scaled, [Float32Node(**row) for row in half.get("float32", ())])


def _parse_layer(number: int, table: Any, int8: bool) -> PlanRow:
    need(isinstance(table, dict) and {"node", "bits"} <= table.keys(), f"layer {number} needs a node and bits")
    _check_keys(table, _KEYS, where := f" of layer {number}")
    form = WeightFormat(**{key: table[key] for key in WeightFormat._fields if key in table})
    need(form.bits in (*range(2, 9), 16, 32), f"the bits{where} must be from 2 to 8, or 16, or 32")
    needs = "bits = 8, symmetric = true, no block, and int8 = true at the top"
    need(not form.int8 or (int8 and form == INT8), f"the int8 kernel{where} needs {needs}")
    return PlanRow(table["node"], tuple(table.get("shape", ())), form if form.code_bits else WeightFormat(form.bits))


def _check_keys(table: Mapping[str, Any], kinds: Mapping[str, type], where: str) -> None:
    words = {
        str: "text",
        list: "a list",
        int: "an integer",
        bool: "true or false",
        float: "a number such as 0.05",
        dict: "a table",
    }
    for key, value in table.items():
        need(key in kinds, f"the key '{key}'{where} is unknown; there are {', '.join(kinds)}")
        need(type(value) is kinds[key], f"'{key}'{where} must be {words[kinds[key]]}")
