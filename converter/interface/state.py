"""Finds the outputs of a model that are fed back to its inputs, as the option `state` names them or as they look."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from onnx import GraphProto, ValueInfoProto

from onnx2mnn.converter.interface.editing import find_port
from onnx2mnn.converter.load.graphs import list_required_inputs
from onnx2mnn.converter.reports.text import format_shape
from onnx2mnn.errors import UsageError, did_you_mean, printable
from onnx2mnn.onnx_graphs import read_declared_dims
from onnx2mnn.option import need
from onnx2mnn.schema.metadata import Port, State
from onnx2mnn.transforms.options import Options

_GROWS = re.compile(r"past|seq|len|cache|time|hist|frame", re.IGNORECASE)
"""The name of a dimension along which a state starts empty."""
_STATE_NAME = re.compile(r"state|past|cache|memory|(^|[^a-z])(h|c|hx|cx|hidden|cell)([^a-z_]|$|_in$)", re.IGNORECASE)
_FEATURES_NAME = re.compile(r"encoder|cross|hidden_states", re.IGNORECASE)
"""What a decoder is given of its encoder is the same in every step, and is not the last step's output."""
_ROLE_WORDS = re.compile(r"past_key_values|past|present|previous|prev|next|new|updated|output|input|out|in|[\W_]")


def find_state(graph: GraphProto, options: Options) -> list[State]:
    """Return the state that the option names, with the shape that each part of it starts in."""
    inputs = {info.name: info for info in list_required_inputs(graph)}
    outputs, pairs = options.outputs or [info.name for info in graph.output], dict[str, str]()
    for source, target in (options.state or {}).items():
        for output, name in _expand_pattern(source, target, outputs):
            find_port(inputs, name, "input")
            need(pairs.setdefault(name, output) == output, f"state feeds two outputs to the input '{name}'; keep one")
    others = {name: read_declared_dims(info) or [] for name, info in inputs.items() if name not in pairs}
    return [
        State(pairs[name], name, info.type.tensor_type.elem_type, _choose_start(info, others))
        for name, info in inputs.items()
        if name in pairs
    ]


def _expand_pattern(source: str, target: str, outputs: Sequence[str]) -> list[tuple[str, str]]:
    """Return each output that `source` matches, with its input. Each * in `target` repeats what its twin matched."""
    if source in outputs:
        return [(source, target)]
    need(source.count("*") == target.count("*"), f"the two sides of the state {source}={target} need as many *")
    pattern = re.compile("(.*?)".join(map(re.escape, source.split("*"))), re.DOTALL)
    pairs = [
        (output, "".join(text + part for text, part in zip(target.split("*"), [*match.groups(), ""])))
        for output in outputs
        if (match := pattern.fullmatch(output))
    ]
    if not pairs:
        raise UsageError(printable(f"the model has no output named '{source}'{did_you_mean(source, outputs)}"))
    return pairs


def _choose_start(
    info: ValueInfoProto, others: Mapping[str, Sequence[int | str | None]]
) -> list[int | tuple[str, int]]:
    """Choose each size of a state's first value, from its declaration and those of the `others` inputs.

    A dynamic size is 0 if its name says that it grows, or else that of another input's axis of the same name. Of the
    rest, the first is the batch and the others are 0.
    """
    declared = read_declared_dims(info)
    need(declared is not None, f"the rank of the state '{info.name}' is not declared; give its shape with input_shapes")
    named = {size: (name, axis) for name, dims in others.items() for axis, size in enumerate(dims) if size}
    start: list[int | tuple[str, int] | None] = [
        size if isinstance(size, int) else 0 if _GROWS.search(size or "") else named.get(size or "")
        for size in declared or ()
    ]
    batches = [(name, 0) for name, dims in others.items() if len(dims) > 1]
    if None in start and not any(isinstance(size, tuple) for size in start):
        start[start.index(None)] = batches[0] if batches else 1
    return [size or 0 for size in start]


def check_state(state: Sequence[State], inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    """Refuse a state whose output cannot be what its input takes."""
    takes, gives = ({port.name: port for port in ports} for ports in (inputs, outputs))
    for item in state:
        x, y = takes[item.input], gives[item.output]
        cause = f"the output '{y.name}' {format_shape(y.shape)} cannot be fed to '{x.name}' {format_shape(x.shape)}"
        need(_can_feed(y, x), f"{cause}, since their types or shapes differ; check state and input_shapes")


def _can_feed(y: Port, x: Port) -> bool:
    if x.shape is None or y.shape is None:
        return x.onnx_type == y.onnx_type
    fixed = [(a, z) for a, z in zip(x.shape, y.shape) if isinstance(a, int) and isinstance(z, int)]
    return x.onnx_type == y.onnx_type and len(x.shape) == len(y.shape) and all(a == z for a, z in fixed)


def suggest_state(inputs: Sequence[Port], outputs: Sequence[Port]) -> str:
    """Return the flags for the outputs that look as if they were fed back, or "" if none does."""
    pairs, names = list(_guess_pairs(inputs, outputs)), [port.name for port in outputs]
    patterns = dict.fromkeys((re.sub(r"\d+", "*", y), re.sub(r"\d+", "*", x)) for y, x in pairs)
    if len(patterns) < len(pairs) and all(y.count("*") == x.count("*") for y, x in patterns):
        expanded = {pair for pattern in patterns for pair in _expand_pattern(*pattern, names)}
        pairs = list(patterns) if expanded == set(pairs) else pairs
    return " ".join(f"--state {shlex.quote(f'{y}={x}')}" for y, x in pairs)


def _guess_pairs(inputs: Sequence[Port], outputs: Sequence[Port]) -> Iterator[tuple[str, str]]:
    """Pair each input that has the name of a state with its namesake, or else with the one output that fits it."""
    free = {y.name: (y, _ROLE_WORDS.sub("", y.name.lower())) for y in outputs}
    for x in inputs if len(inputs) > 1 and len(outputs) > 1 else ():
        if _STATE_NAME.search(x.name) and not _FEATURES_NAME.search(x.name):
            core = _ROLE_WORDS.sub("", x.name.lower())
            fitting = [name for name, (y, _) in free.items() if name != x.name and _can_feed(y, x)]
            alike = [name for name in fitting if free[name][1] in (core, core + "n", core.removesuffix("0") + "n")]
            if len(found := alike or fitting) == 1:
                del free[found[0]]
                yield found[0], x.name
