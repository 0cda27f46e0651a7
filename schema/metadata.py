"""Reads and writes the block in which a converted file describes itself, so it needs no side file.

It is JSON under the key `onnx2mnn` of the file's metadata. An op's source node is not in it: that is the op's name.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from onnx2mnn import limits
from onnx2mnn.errors import BadFileError
from onnx2mnn.schema.naming import SEED
from onnx2mnn.schema.net import Attribute, Extra, ExtraInfo, Net
from onnx2mnn.schema.reader import from_bytes
from onnx2mnn.schema.writer import to_bytes

KEY = "onnx2mnn"
FORMAT_VERSION = 1
MAX_EXPONENT = 26
_FLOAT_TYPES = {1, 10, 11, 16, 17, 18, 19, 20, 23, 24}


class Port(NamedTuple):
    """Describes an input or output as the ONNX model declares it."""

    name: str
    onnx_type: int
    """A `TensorProto.DataType`."""
    shape: list[int | str | None] | None

    @property
    def is_float(self) -> bool:
        """Return whether the file holds it as float32, and not as integers."""
        return self.onnx_type in _FLOAT_TYPES


class Draw(NamedTuple):
    """Describes a tensor of random numbers: uniform on [a, b), or normal with mean a and deviation b.

    For the four Random operators it is the node's output. For Bernoulli, Multinomial and Dropout it is the uniform
    noise on [0, 1) that the output is computed from.
    """

    tensor: str
    graph: str
    """The subgraph that holds the tensor; empty for the main graph."""
    node: str
    output: str
    """The name of the ONNX node's first output."""
    distribution: Literal["uniform", "normal"]
    a: float
    b: float


class State(NamedTuple):
    """Describes an output that the next call takes as an input. The first call takes zeros."""

    output: str
    input: str
    onnx_type: int
    start: Sequence[int | tuple[str, int]]
    """The shape of those zeros. A pair stands for the size of that input of the call along that axis."""

    def find_start_shape(self, shapes: Mapping[str, Sequence[int]]) -> list[int]:
        """Return the shape of the zeros, for a call whose other inputs have these `shapes`."""
        return [size if isinstance(size, int) else shapes[size[0]][size[1]] for size in self.start]


class Metadata(NamedTuple):
    version: str
    options: dict[str, Any]
    """The options that differ from their defaults."""
    inputs: list[Port]
    outputs: list[Port]
    draws: list[Draw]
    exponents: Mapping[int, int] = {}
    """The values that were scaled down to fit half precision, by their ids, each with its power of two."""
    precision: Literal["fp32", "fp16"] = "fp32"
    """The lowest precision that the file is known to hold in."""
    optional: Sequence[Port] = ()
    """The tensors that an app may feed, though the runtime does not list them among the inputs."""
    seed: str = ""
    """The one of those that seeds the draws. A file that has one draws anew on every call that does not feed it."""
    half_error: float | None = None
    """The relative error within which it holds in half precision, if single values may miss the usual tolerance."""
    source: str = ""
    """The fingerprint of the ONNX model's files."""
    state: Sequence[State] = ()

    @property
    def seed_input(self) -> str | None:
        """The input, required or optional, that seeds the file's random draws."""
        name = SEED if self.options.get("random") == "seed-input" else self.seed
        return name if self.draws and any(port.name == name for port in (*self.inputs, *self.optional)) else None

    @property
    def is_calibrated(self) -> bool:
        """Whether the weights were rounded on samples, without which they cannot be made again."""
        given = {name for name, value in self.options.items() if value}
        return bool(given & {"max_error", "int8"}) and not given & {"fp16", "weight_bits"}


def pack(metadata: Metadata, properties: Mapping[str, str], runtime_version: str) -> ExtraInfo:
    """Build the table that holds onnx2mnn's block beside the model's own `properties`."""
    defaults = Metadata._field_defaults
    fields = {key: value for key, value in metadata._asdict().items() if key not in defaults or value != defaults[key]}
    block = json.dumps({"format": FORMAT_VERSION, **fields}, separators=(",", ":"))
    attributes = [Attribute(key=key, s=text) for key, text in {**properties, KEY: block}.items()]
    return ExtraInfo(buffer=np.frombuffer(to_bytes(Extra(attributes=attributes)), np.int8), version=runtime_version)


def amend(net: Net, **fields: Any) -> None:
    """Change fields of the block in a net that onnx2mnn made."""
    block = metadata_of(net)
    assert block and net.extra_info
    net.extra_info = pack(block._replace(**fields), properties_of(net), net.extra_info.version)


def properties_of(net: Net) -> dict[str, str]:
    """Return every string in the file's metadata, including onnx2mnn's block."""
    if net.extra_info is None or net.extra_info.buffer is None or not net.extra_info.buffer.size:
        return {}
    extra = from_bytes(Extra, np.asarray(net.extra_info.buffer).tobytes())
    return {attribute.key: attribute.s for attribute in extra.attributes if attribute.s is not None}


def metadata_of(net: Net) -> Metadata | None:
    """Return onnx2mnn's block, or None for a file from another converter."""
    text = properties_of(net).get(KEY)
    if text is None:
        return None
    try:
        block = json.loads(text)
        if block["format"] > FORMAT_VERSION:
            raise BadFileError(f"its metadata has format {block['format']}, from a later onnx2mnn; upgrade to read it")
        metadata = Metadata(
            str(block["version"]),
            _check_options(dict(block["options"])),
            [_parse_port(*port) for port in block["inputs"]],
            [_parse_port(*port) for port in block["outputs"]],
            [_parse_draw(*draw) for draw in block["draws"]],
            {int(number): _check_exponent(power) for number, power in dict(block.get("exponents", {})).items()},
            "fp16" if block.get("precision") == "fp16" else "fp32",
            tuple(_parse_port(*port) for port in block.get("optional", ())),
            str(block.get("seed", "")),
            _check_relative_error(block["half_error"]) if "half_error" in block else None,
            str(block.get("source", "")),
        )
        return metadata._replace(state=tuple(_parse_state(metadata, *state) for state in block.get("state", ())))
    except (ValueError, KeyError, TypeError, IndexError, OverflowError, RecursionError) as error:
        raise BadFileError("its onnx2mnn metadata is damaged; convert the model again") from error


def _check_options(options: dict[str, Any]) -> dict[str, Any]:
    """Check those of the conversion's options that verification relies on, and return them all."""
    for shape in dict(options.get("input_shapes") or {}).values():
        if not all(type(size) is int and -1 <= size <= limits.MAX_ELEMENTS for size in shape):
            raise ValueError("not a shape")
    if not all(isinstance(table["format"], str) for table in dict(options.get("image_inputs") or {}).values()):
        raise ValueError("not a pixel format")
    if not 0 < options.get("max_error", 1) <= 1 or options.get("weight_bits", 8) not in range(2, 9):
        raise ValueError("not a budget, or not a width")
    return options


def _check_relative_error(number: float) -> float:
    if not 0 < number <= 1:
        raise ValueError("not a relative error")
    return number


def _check_exponent(power: int) -> int:
    if type(power) is not int or not 0 < power <= MAX_EXPONENT:
        raise ValueError("not an exponent")
    return power


def _parse_port(name: str, onnx_type: int, shape: list[int | str | None] | None) -> Port:
    return Port(str(name), int(onnx_type), None if shape is None else list(shape))


def _parse_draw(tensor: str, graph: str, node: str, output: str, distribution: str, a: float, b: float) -> Draw:
    kind: Literal["uniform", "normal"] = "normal" if distribution == "normal" else "uniform"
    return Draw(str(tensor), str(graph), str(node), str(output), kind, float(a), float(b))


def _parse_state(metadata: Metadata, output: str, name: str, onnx_type: int, start: list[Any]) -> State:
    ranks = {port.name: len(port.shape or ()) for port in metadata.inputs}
    sizes = [size if type(size) is int else (str(size[0]), operator.index(size[1])) for size in start]
    fit = (0 <= x <= limits.MAX_ELEMENTS if isinstance(x, int) else 0 <= x[1] < ranks[x[0]] for x in sizes)
    if not all(fit) or name not in ranks or all(port.name != output for port in metadata.outputs):
        raise ValueError("not a state of this file")
    return State(output, name, int(onnx_type), sizes)
