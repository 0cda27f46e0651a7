"""Makes an input of an ONNX model take pixels as a camera or a bitmap holds them: bytes, with the channels last."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnx2mnn.converter.accuracy.compare import is_exact
from onnx2mnn.converter.samples.generated import PIXELS, read_input_spec
from onnx2mnn.converter.samples.images import choose_image_axes, choose_normalisation
from onnx2mnn.converter.samples.matching import format_dims
from onnx2mnn.converter.samples.media import list_fixed_sizes
from onnx2mnn.converter.samples.settings import parse_pixel_table
from onnx2mnn.onnx_graphs import all_graphs, subgraphs
from onnx2mnn.option import need

_LUMA = {"r": 0.299, "g": 0.587, "b": 0.114, "a": 0.0}
"""The share of each colour in grey, by ITU-R BT.601. Pillow and OpenCV use the same."""


def take_pixels(model: ModelProto, info: ValueInfoProto, table: Mapping[str, Any]) -> None:
    """Put nodes before the input `info` that compute it from pixels. `table` is its entry in `image_inputs`.

    The nodes come in the order in which the first convolution can take them in, from the last one back.
    """
    spec, settings, form = read_input_spec(info), parse_pixel_table(table), table["format"]
    what = f"input '{spec.name}', which is {spec.dtype} {format_dims(spec)},"
    sizes = list_fixed_sizes(spec, [None, None, None, 3] if settings.image_layout == "nhwc" else [None, 3, None, None])
    axes = choose_image_axes(spec, sizes, settings.image_layout)
    need(axes, f"{what} is not an image of 1, 3 or 4 channels; check its name and image_layout")
    need(
        all(port.name != spec.name for port in model.graph.output), f"{what} is an output too, so it must keep its type"
    )
    batch, declared = len(sizes) - len(axes), list(spec.dims or sizes)
    channels = 1 if axes == "HW" else sizes[batch + axes.index("C")] or 3
    need(channels < 4 or form.endswith("a"), f"{what} has an alpha channel; give it rgba or bgra")
    scale, mean, deviation = choose_normalisation(spec, channels, settings)
    factors = np.broadcast_to(scale / np.array(deviation), channels)
    shifts = np.broadcast_to(-np.array(mean) / scale, channels)
    need(spec.dtype != np.int8, f"{what} cannot hold pixels; export the model with a float or uint8 input")
    is_plain = (factors == 1).all() and not shifts.any()
    need(
        is_plain or not is_exact(spec.dtype), f"{what} takes integers; leave out image_scale, image_mean and image_std"
    )

    chain, source = _NodeChain(model, spec.name), "y" if form == "gray" else form
    rank, axis = batch + 3, batch + (0 if axes == "CHW" else 2)
    chain.add("Cast", to=TensorProto.FLOAT)
    if channels == 1 and source != "y":
        chain.add("MatMul", np.array([[_LUMA[colour]] for colour in source], np.float32))
        source = "y"
    if axes == "CHW":
        chain.add("Transpose", perm=[*range(batch), rank - 1, rank - 3, rank - 2])
    wanted = ((settings.channel_order or "rgb") + "a")[:channels]
    picks = [source.index("y" if source == "y" else colour) for colour in wanted]
    along = [-1, *[1] * (rank - 1 - axis)]
    if len(source) < channels:
        chain.add("Gather", np.array(picks, np.int64), axis=axis)
        source, picks = wanted, list(range(channels))
    for operator, values, neutral in ("Add", shifts, 0), ("Mul", factors, 1):
        if (values != neutral).any():
            chain.add(operator, _spread(values, picks, len(source)).reshape(along))
    if picks != list(range(len(source))):
        chain.add("Gather", np.array(picks, np.int64), axis=axis)
    if axes == "HW":
        chain.add("Gather", np.array(0, np.int64), axis=axis)
    if spec.dtype != np.float32:
        chain.add("Cast", to=info.type.tensor_type.elem_type)
    chain.insert()

    height, width = (declared[batch + axes.index(letter)] for letter in "HW")
    shape = [*declared[:batch], height, width, 1 if form == "gray" else len(form)]
    info.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.UINT8, shape))
    info.type.denotation = PIXELS + form


def _spread(values: np.ndarray[Any, Any], picks: Sequence[int], count: int) -> np.ndarray[Any, Any]:
    """Put each of the model's channels' `values` at the channel of the pixels that it is taken from."""
    spread = np.full(count, values[0], np.float32)
    spread[list(picks)] = values
    return spread


class _NodeChain:
    """Builds nodes of which each reads the one before, and puts them between an input and its readers."""

    def __init__(self, model: ModelProto, name: str) -> None:
        self._model, self._input, self._last, self._nodes = model, name, name, list[NodeProto]()
        taken = {own for graph in all_graphs(model.graph) for own in _list_own_names(graph)}
        self._names = (new for number in itertools.count(1) if (new := f"{name}/pixels/{number}") not in taken)

    def add(self, operator: str, constant: np.ndarray[Any, Any] | None = None, **attributes: Any) -> None:
        operands = [self._last]
        if constant is not None:
            operands.append(next(self._names))
            self._model.graph.initializer.append(numpy_helper.from_array(constant, operands[1]))
        self._last = next(self._names)
        self._nodes.append(helper.make_node(operator, operands, [self._last], self._last, **attributes))

    def insert(self) -> None:
        graph = self._model.graph
        _redirect_readers(graph, self._input, self._last)
        for node in reversed(self._nodes):
            graph.node.insert(0, node)
        noted = [info for info in graph.value_info if info.name != self._input]
        graph.ClearField("value_info")
        graph.value_info.extend(noted)
        self._model.ir_version = max(self._model.ir_version, 4)  # before it, each constant had to be an input too
        if all(entry.domain for entry in self._model.opset_import):
            self._model.opset_import.append(helper.make_opsetid("", 13))


def _redirect_readers(graph: GraphProto, old: str, new: str) -> None:
    """Make every node that reads the value `old` read `new`, but not where a subgraph has its own of that name."""
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for inner in subgraphs(node):
            if old not in _list_own_names(inner):
                _redirect_readers(inner, old, new)
                for info in inner.output:
                    info.name = new if info.name == old else info.name


def _list_own_names(graph: GraphProto) -> list[str]:
    given = [*(info.name for info in graph.input), *(tensor.name for tensor in graph.initializer)]
    return [*given, *(name for node in graph.node for name in node.output)]
