"""Declares a .mnn file's inputs and outputs as ONNX does, and builds the graph between them."""

from __future__ import annotations

from typing import NamedTuple

from onnx import defs

from onnx2mnn.errors import Problem, RefusedError
from onnx2mnn.schema import params
from onnx2mnn.schema.enums import DataType, Layout, Usage
from onnx2mnn.schema.file import ModelFile
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.metadata import Port, metadata_of
from onnx2mnn.schema.net import unread_tensors
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import BOOL, FLOAT32, INT8, INT32, INT64, UINT8, DType
from onnx2mnn.transforms.ir.refusal import Refusal
from onnx2mnn.transforms.reverse.builder import OnnxBuilder
from onnx2mnn.transforms.reverse.graph import OnnxGraph, OnnxValue, TensorList, damaged, drop_symbols, inexpressible
from onnx2mnn.transforms.reverse.inference import require_type
from onnx2mnn.transforms.reverse.walker import GraphState, Tagged, Walker

OPSETS = range(14, min(28, defs.onnx_opset_version()) + 1)
"""From the first in which Reshape can give an empty tensor, to the last that ONNX Runtime 1.32 loads and onnx knows."""
DEFAULT_OPSET = 21

# The runtime reports an input of any other type as float.
_INPUT_TYPES = {DataType.INT32: INT32, DataType.INT64: INT32, DataType.INT8: INT8, DataType.UINT8: UINT8}


class ReversedModel(NamedTuple):
    graph: OnnxGraph
    inputs: list[Port]
    outputs: list[Port]
    opset: int
    defaults: dict[str, Array]
    """The values of the inputs that may be left out."""


def reverse(file: ModelFile, opset: int | None) -> ReversedModel:
    """Convert a .mnn file to an ONNX graph, or raise `RefusedError`.

    Without an `opset` it is the default, or a later one if the model needs that.
    """
    if file.net.usage == Usage.INFERENCE_STATIC:
        cause = "the file is in the static form, whose ops are raw copies and loops"
        raise RefusedError(file.path.name, [Problem("unknown-operator", cause, "use a file that is not static")])
    metadata, chosen, any_batch = metadata_of(file.net), opset or DEFAULT_OPSET, True
    while True:
        walker = Walker(file, metadata)
        result = _try_reverse(walker, chosen, any_batch)
        unranked = result is not None and any(port.shape is None for port in result.outputs)
        needs_sizes = any_batch and not metadata and (unranked or any(p.reason == "shape" for p in walker.problems))
        if result and not walker.problems and not needs_sizes:
            return result
        if opset is None and chosen < walker.needed_opset <= OPSETS[-1]:
            chosen = walker.needed_opset
        elif needs_sizes:
            any_batch = False
        else:
            raise RefusedError(file.path.name, walker.problems)


def _try_reverse(walker: Walker, opset: int, any_batch: bool) -> ReversedModel | None:
    net, metadata = walker.net, walker.metadata
    b, scope = OnnxBuilder(OnnxGraph(walker.file.path.stem or "model"), opset), GraphState(net)
    declared = {port.name: port for port in (metadata.inputs if metadata else ())}
    inputs, indices = [], {name: index for index, name in enumerate(net.tensors)}
    try:
        for op in net.ops:
            if op.type == "Input" and op.outputs:
                table = op.main if isinstance(op.main, params.Input) else params.Input()
                name = net.tensors[op.outputs[0]]
                inputs.append(declared.get(name) or _describe_input(name, table, any_batch and not metadata))
                layout = Layout.NHWC if table.layout == Layout.NHWC else Layout.NCHW
                scope.tensors[op.outputs[0]] = Tagged(_add_input(b, inputs[-1]), layout)
        defaults = dict[str, Array]()
        for port in (port for port in (metadata.optional if metadata else ()) if port.name != walker.seed):
            found = walker.walk(b, GraphState(net), [indices[port.name]]) if port.name in indices else None
            if not found or found[0].value.const is None:
                raise damaged(f"its optional input '{port.name}' has no default value")
            found[0].value.name = ""
            defaults[port.name] = found[0].value.const.astype(_check_port(b, port))
            inputs.append(port)
            scope.tensors[indices[port.name]] = Tagged(_add_input(b, port))
        names = list(dict.fromkeys(net.output_names or unread_tensors(net)))
        fed = {port.name: value for port, value in zip(inputs, b.graph.inputs)}
        if "" in (*names, *fed) or len(fed) < len(inputs) or not names:
            raise damaged("its inputs and outputs do not have distinct names")
        results = walker.walk(b, scope, [indices[name] for name in names])
        if results is None:
            return None
        b.origin = ""
        declared = {port.name: port for port in (metadata.outputs if metadata else ())}
        named = {name: x for name, (x, _) in zip(names, results) if name not in fed}
        computed = {name: _cast_output(b, x, declared.get(name)) for name, x in named.items()}
    except Refusal as refusal:
        walker.report(refusal)
        return None
    b.finish(list(computed.values()))
    own = dict(zip(computed, b.graph.outputs)) | fed
    b.graph.outputs = [own[name] for name in names]
    b.graph.prune(set())
    outputs = [_describe_output(name, own[name], declared.get(name)) for name in names]
    return ReversedModel(b.graph, inputs, outputs, opset, defaults)


def _describe_input(name: str, table: params.Input, any_batch: bool) -> Port:
    """Describe an input that has no metadata.

    MNN's converter writes 1 for a first dimension that is dynamic, and the runtime takes any size there.
    """
    sizes = [size if size >= 0 else f"{name}_{axis}" for axis, size in enumerate(table.dims or ())]
    if any_batch and sizes[:1] == [1]:
        sizes[0] = f"{name}_0"
    return Port(name, dtypes.to_onnx(_INPUT_TYPES.get(table.dtype, FLOAT32)), [*sizes])


def _add_input(b: OnnxBuilder, port: Port) -> OnnxValue:
    """Add an input to the graph.

    Sizes of the same name get different symbols, since nothing holds a caller to the names.
    """
    dtype = _check_port(b, port)
    x = OnnxValue(dtype, drop_symbols(port.shape))
    x.name = port.name
    b.graph.inputs.append(x)
    if dtype in (BOOL, INT8, UINT8, INT32, INT64):
        return x
    return b.cast(x, FLOAT32 if x.is_float else INT64 if dtype.itemsize >= 4 else INT32)


def _cast_output(b: OnnxBuilder, x: OnnxValue, port: Port | None) -> OnnxValue:
    if isinstance(x, TensorList):
        raise inexpressible("an output is a TensorArray, which the runtime gives as its elements end to end")
    if port is None:
        return b.cast(x, INT32) if x.dtype in (BOOL, INT64) else x
    dtype = _check_port(b, port)
    if "float8" in dtype.name:  # the values are already rounded, and may be infinite
        return b.add("Cast", [x], {"to": port.onnx_type, "saturate": 0}, [OnnxValue(dtype, x.shape)])[0]
    return b.cast(x, dtype)


def _check_port(b: OnnxBuilder, port: Port) -> DType:
    dtype = dtypes.from_onnx(port.onnx_type)
    numbers = [size for size in port.shape or () if not isinstance(size, str | None)]
    if not all(type(size) is int and 0 <= size < 2**63 for size in numbers):
        raise damaged(f"its metadata gives '{port.name}' a shape that is none")
    require_type(dtype, b.opset)
    return dtype


def _describe_output(name: str, x: OnnxValue, port: Port | None) -> Port:
    return port if port and port.shape is not None else Port(name, dtypes.to_onnx(x.dtype), drop_symbols(x.shape))
