"""Writes whole programs that run one .mnn file.

They are ASCII, and names reach them only as literals or through `_escape_comment`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx2mnn.converter.inspection.example_inputs import FilledInput
from onnx2mnn.converter.reports.pages import render_program
from onnx2mnn.converter.reports.text import format_shape
from onnx2mnn.errors import printable

Facts = Mapping[str, Any]


_CPP_TYPES = {"float32": "float", "int32": "int32_t", "int8": "int8_t", "uint8": "uint8_t"}
_PYTHON_LAYOUTS = {"NHWC": "variable({}, F.NHWC)", "NC4HW4": "F.convert(variable({}), F.NC4HW4)"}


def write_python_program(facts: Facts, inputs: Sequence[FilledInput]) -> str:
    rows, variables = [], []
    for x, port in _list_fed_inputs(facts, inputs):
        value = "secrets.randbits(31)" if x.name == facts["seed"] else x.value
        rows.append(f"{x.name!a}: np.full({x.shape}, {value}, np.{x.dtype}),{_comment_on_port(port, '#')}")
        variables.append(_PYTHON_LAYOUTS.get(port["layout"], "variable({})").format(f"inputs[{x.name!a}]"))
    is_plain = all(port["layout"] not in _PYTHON_LAYOUTS for port in facts["inputs"])
    return render_program(
        "example.py.jinja",
        seed=facts["seed"],
        remarks=_list_remarks(facts),
        path=ascii(facts["model"]),
        inputs=rows,
        outputs=ascii([port["name"] for port in facts["outputs"]]),
        mode=_name_precision(facts),
        is_gpu=facts["target"] == "gpu",
        variables="[variable(array) for array in inputs.values()]" if is_plain else f"[{', '.join(variables)}]",
    )


def write_cpp_program(facts: Facts, inputs: Sequence[FilledInput]) -> str:
    """Return the source of a C++ program that runs the file.

    A static file gets the Session API, since MNN's smallest build has no other.
    """
    rows, is_static = [], facts["static"]
    for x, port in _list_fed_inputs(facts, inputs):
        value = "std::random_device{}() >> 1" if x.name == facts["seed"] else x.value
        kind, layout = _CPP_TYPES[x.dtype], port["layout"] if port["layout"] in _PYTHON_LAYOUTS else "NCHW"
        if is_static:
            tensor = f"inputs[{_format_cpp_string(x.name)}]"
            call = f"fill<{kind}>({tensor}, {value}, MNN::Tensor::{'TENSORFLOW' if layout == 'NHWC' else 'CAFFE'})"
        else:
            call = f"inputs.push_back(filled<{kind}>({{{', '.join(map(str, x.shape))}}}, {value}, {layout}))"
        rows.append(f"{call};{_comment_on_port(port, '//', with_shape=is_static)}")
    names = [port["name"] for port in facts["outputs"]]
    return render_program(
        "example.cpp.jinja",
        is_static=is_static,
        remarks=_list_remarks(facts),
        path=_format_cpp_string(facts["model"]),
        names=_format_cpp_list(x.name for x, _ in _list_fed_inputs(facts, inputs)),
        inputs=rows,
        outputs=_format_cpp_list(names),
        labels="" if all(map(str.isprintable, names)) else _format_cpp_list(map(printable, names)),
        mode=_name_precision(facts),
        is_gpu=facts["target"] == "gpu",
    )


def _list_fed_inputs(facts: Facts, inputs: Sequence[FilledInput]) -> list[tuple[FilledInput, Facts]]:
    """Pair each input with its description, and add the optional seed, without which every launch draws alike."""
    seeds = [port for port in facts["optional_inputs"] if port["name"] == facts["seed"]]
    return [*zip(inputs, facts["inputs"]), *((FilledInput(port["name"], "int32", [1], 0), port) for port in seeds)]


def _name_precision(facts: Facts) -> str:
    return "Low" if facts["precision"] == "fp16" else "High"


def _list_remarks(facts: Facts) -> Iterator[str]:
    if facts["oldest_runtime"]:
        yield _escape_comment(f"The file needs MNN {facts['oldest_runtime']} or later.")
    if facts["needs_module_api"]:
        yield "Only the Module API runs it, not the Session (Interpreter) API."
    if facts["weight_file"]:
        yield _escape_comment(f"Keep {facts['weight_file']} beside it: the model does not run without that file.")
    if facts["seed"]:
        yield _escape_comment(f"Feed a new {facts['seed']!a} on every call: equal seeds give equal noise.")
    for port in facts["optional_inputs"]:
        if port["name"] != facts["seed"]:
            yield _escape_comment(f"To override the default of {port['name']!a}, add it to the inputs.")
    if facts["target"] == "gpu":
        yield "It is written for a GPU. An MNN that is built without that backend prints a line, and uses the CPU."
    if not facts["model"].isascii():
        yield "On Windows, MNN opens only a path that the system's code page can spell."


def _comment_on_port(port: Facts, mark: str, with_shape: bool = False) -> str:
    """Return a comment on what the code does not show: which sizes may change, and the type in ONNX."""
    shape, source = port["shape"], port.get("onnx_type", port["type"])
    parts = [f"{source} in ONNX"] if source != port["type"] else []
    if shape is None or with_shape or not all(isinstance(size, int) for size in shape):
        parts.append("any shape" if shape is None else f"shape {format_shape(shape)}")
    return f"  {mark} {_escape_comment('; '.join(parts))}" if parts else ""


def _escape_comment(text: str) -> str:
    """Escape text for a comment of one line.

    It must end in a word of ours, since in C++ a backslash would continue it.
    """
    return printable(text).encode("ascii", "backslashreplace").decode()


def _format_cpp_string(text: str) -> str:
    """Return a C++ string literal. An octal escape, unlike a hexadecimal one, cannot swallow the next character."""
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], text.encode(errors="surrogateescape"))
    return f'"{escaped.decode()}"'


def _format_cpp_list(texts: Iterable[str]) -> str:
    return "{" + ", ".join(map(_format_cpp_string, texts)) + "}"
