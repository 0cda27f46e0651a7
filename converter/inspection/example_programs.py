"""Writes the classes and programs that run one .mnn file, in Python, C++ and Java."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnx2mnn.converter.inspection.example_inputs import FilledInput, find_stored_type
from onnx2mnn.converter.inspection.literals import FILTERS, escape_comment, join_words, make_identifiers
from onnx2mnn.converter.io.output import check_output, write_file
from onnx2mnn.converter.reports.pages import render_program
from onnx2mnn.converter.reports.text import format_shape
from onnx2mnn.option import need

Facts = Mapping[str, Any]

_PACKAGE = "com.example.mnn"
_TYPES = {
    "float32": ("float", "float"),
    "int32": ("int32_t", "int"),
    "int8": ("int8_t", "byte"),
    "uint8": ("uint8_t", "byte"),
}
"""The types of C++ and Java for each of the runtime's."""


class _Tensor(NamedTuple):
    """Describes an input or an output to the templates."""

    name: str
    field: str
    dtype: str
    cpp_type: str
    java_type: str
    comment: str
    """What the code does not show: the sizes, the type in ONNX and the format of pixels."""
    label: str
    """The name, and then the comment."""
    layout: str
    dims: Sequence[int]
    """The sizes to check, with -1 for any."""
    is_unranked: bool
    is_seed: bool
    source: int | None = None
    """For an input that is state, the position of its output."""
    start: Sequence[int | tuple[int, int]] = ()
    """That state's first shape, in which a pair is another input's position and its axis."""
    shape: Sequence[int] = ()
    size: int = 0
    value: int = 0


def write_example(facts: Facts, inputs: Sequence[FilledInput], language: str, is_split: bool) -> dict[str, str]:
    """Return the text of each file, by its path. Unless it `is_split`, a program in Python or C++ is one file."""
    values = _describe_file(facts, inputs) | {"has_header": is_split}
    java = f"java/{_PACKAGE.replace('.', '/')}"
    templates = {
        "python": {"run.py": "example.py"},
        "cpp": {"main.cpp": "example.cpp"} | ({"model.hpp": "model.hpp"} if is_split else {}),
        "java": {
            f"{java}/{values['class_name']}.java": "model.java",
            f"{java}/Example.java": "example.java",
            **{f"cpp/{name}": name for name in ("model.hpp", "bridge.cpp", "CMakeLists.txt")},
        },
    }
    return {path: render_program(f"{name}.jinja", FILTERS, values) for path, name in templates[language].items()}


def save_example(files: Mapping[str, str], folder: Path) -> None:
    """Write the files into a folder. One that is there with other contents may be the user's, and is not replaced."""
    for name, text in files.items():
        check_output(path := folder / name)
        need(
            not path.exists() or path.read_bytes() == text.encode(), f"{path} exists; remove it, or name another folder"
        )
    for name, text in files.items():
        write_file(folder / name, text.encode())


def _describe_file(facts: Facts, filled: Sequence[FilledInput]) -> dict[str, Any]:
    ports = [*facts["inputs"], *(port for port in facts["optional_inputs"] if port["name"] == facts["seed"])]
    inputs, outputs = _describe_ports(facts, ports), _describe_ports(facts, facts["outputs"])
    positions, sources = ({x.name: at for at, x in enumerate(tensors)} for tensors in (inputs, outputs))
    for at, x in enumerate(filled):
        inputs[at] = inputs[at]._replace(shape=x.shape, size=math.prod(x.shape), value=x.value)
    for item in facts["state"]:
        start = [size if isinstance(size, int) else (positions[size[0]], size[1]) for size in item["start"]]
        at = positions[item["input"]]
        inputs[at] = inputs[at]._replace(source=sources[item["output"]], start=start)
    carried = {item["output"] for item in facts["state"]}
    name = join_words(Path(facts["model"]).stem).lstrip("0123456789").removesuffix("Model") + "Model"
    return {
        "path": facts["model"],
        "remarks": list(_list_remarks(facts)),
        "inputs": inputs,
        "outputs": outputs,
        "fed": [x for x in inputs if x.source is None and not x.is_seed],
        "given": [y for y in outputs if y.name not in carried] or outputs,
        "state": [x for x in inputs if x.source is not None],
        "seed": facts["seed"],
        "mode": "Low" if facts["precision"] == "fp16" else "High",
        "is_gpu": facts["target"] == "gpu",
        "is_static": facts["static"],
        "is_ours": facts["target"] is not None,
        "is_packed": any(x.layout == "NC4HW4" for x in inputs),
        "weight_file": facts["weight_file"],
        "package": _PACKAGE,
        "class_name": name[0].upper() + name[1:],
        "library": f"{name.lower()}_jni",
    }


def _describe_ports(facts: Facts, ports: Sequence[Facts]) -> list[_Tensor]:
    """Describe inputs or outputs. Another converter writes 1 for a size that may change, so only ours are checked."""
    tensors, is_checked = [], facts["target"] is not None or facts["static"]
    for port, field in zip(ports, make_identifiers(port["name"] for port in ports)):
        dtype, shape = find_stored_type(port["type"] or port.get("onnx_type", "float32")), port["shape"]
        parts = [f"{port['onnx_type']} in ONNX"] if port.get("onnx_type", dtype) != dtype else []
        parts += [f"{port['pixels']} pixels"] if "pixels" in port else []
        comment = "; ".join([*parts, "any shape" if shape is None else f"shape {format_shape(shape)}"])
        layout = port["layout"] if port.get("layout") in ("NHWC", "NC4HW4") else "NCHW"
        dims = [size if isinstance(size, int) else -1 for size in shape or ()]
        label, is_seed = f"{port['name']!r}: {comment}", port["name"] == facts["seed"]
        is_unranked = shape is None or not is_checked
        tensors.append(
            _Tensor(port["name"], field, dtype, *_TYPES[dtype], comment, label, layout, dims, is_unranked, is_seed)
        )
    return tensors


def _list_remarks(facts: Facts) -> Iterator[str]:
    if facts["oldest_runtime"]:
        yield escape_comment(f"The file needs MNN {facts['oldest_runtime']} or later.")
    if facts["needs_module_api"]:
        yield "Only the Module API runs it, not the Session (Interpreter) API."
    if facts["weight_file"]:
        yield escape_comment(f"Keep {facts['weight_file']} beside it: the model does not run without that file.")
    if facts["seed"]:
        yield escape_comment(f"Each call feeds a new {facts['seed']!a}: equal seeds give equal noise.")
    for port in facts["optional_inputs"]:
        if port["name"] != facts["seed"]:
            yield escape_comment(f"To override the default of {port['name']!a}, add it to the inputs.")
    if facts["target"] == "gpu":
        yield "It is written for a GPU. An MNN that is built without that backend prints a line, and uses the CPU."
    if not facts["model"].isascii():
        yield "On Windows, MNN opens only a path that the system's code page can spell."
