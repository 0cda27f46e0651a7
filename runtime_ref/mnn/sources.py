"""These kernels make values: inputs, constants, ranges, fills and random draws."""

from __future__ import annotations

import math

import numpy as np

from onnx2mnn.errors import UsageError
from onnx2mnn.runtime_ref.mnn.arithmetic import to_int32
from onnx2mnn.runtime_ref.mnn.call import OpCall, Tensor, dtype_of, kernel, read_int, read_ints
from onnx2mnn.runtime_ref.mnn.faults import check_shape, require
from onnx2mnn.schema import params
from onnx2mnn.schema.decode import decode_blob
from onnx2mnn.schema.enums import DataType, Layout
from onnx2mnn.schema.lazy import Array
from onnx2mnn.schema.net import Blob


@kernel("Input")
def feed_input(call: OpCall) -> Tensor:
    """Give an input its value. A module takes the layout of what it is fed, whatever the file declares."""
    name = call.node.graph.tensors[call.node.outputs[0]]
    if name not in call.session.feeds:
        raise UsageError(f"no value was given for the input {name}")
    return Tensor(call.session.feeds[name], Layout.NCHW)


@kernel("Const", "TrainableParam")
def constant(call: OpCall) -> Tensor:
    if call.node in call.session.overwritten:
        return call.session.overwritten[call.node]
    blob = call.table(Blob)
    if blob.dtype == DataType.HALF and blob.external:
        require(blob.uint8s is not None, "an external half constant needs a dummy vector in the file")
    (array,) = call.load_weights(lambda: [decode_blob(blob, call.session.file)])
    if blob.dtype == DataType.BFLOAT16:  # stays two bytes wide, and only Cast can read it
        array = np.asarray(array.view(np.uint32) >> 16).astype(np.uint16)
    return Tensor(array, blob.layout)


@kernel("Fill")
def fill(call: OpCall, shape: Array, value: Array) -> Tensor:
    return Tensor(np.full(check_shape(read_ints(shape)), value.flat[0]), call.inputs[1].layout)


@kernel("ZerosLike")
def zeros_like(call: OpCall, x: Array) -> Array:
    return np.zeros(x.shape, x.dtype)


@kernel("EyeLike")
def eye_like(call: OpCall, x: Array, diagonal: Array | None = None) -> Array:
    require(x.ndim in (2, 3) and x.itemsize == 4, "it takes float32 or int32 matrices")
    eye = np.eye(x.shape[-2], x.shape[-1], 0 if diagonal is None else read_int(diagonal), x.dtype)
    return np.broadcast_to(eye, x.shape)


@kernel("Range", accepts="plain")
def arange(call: OpCall, start: Array, limit: Array, delta: Array) -> Array:
    """Make a range.

    The length is found in float32, even for integers, and each value is the one before plus `delta`.
    """
    require(start.dtype == limit.dtype == delta.dtype and start.itemsize == 4, "it would misread the type of an input")
    first, last, step = (np.float32(array.flat[0]) for array in (start, limit, delta))
    backwards = last < first if step > 0 else last > first
    count = 0 if backwards else to_int32(np.ceil(np.abs((last - first) / step))).item()
    terms = np.full(check_shape([count]), delta.flat[0])
    terms[:1] = start.flat[0]
    return np.cumsum(terms, dtype=start.dtype)


@kernel("LinSpace", floats=True)
def linspace(call: OpCall, start: Array, stop: Array, count: Array) -> Array:
    return np.linspace(start.flat[0], stop.flat[0], check_shape([read_int(count)])[0], dtype=np.float32)


@kernel("RandomUniform", "RandomNormal")
def random(call: OpCall, shape: Array, *_: Array) -> Array:
    """Draw numbers. Every execution restarts one of two streams: the seeded ops', or the unseeded ones'."""
    table, dims = call.table(params.Random), check_shape(read_ints(shape))
    generator = np.random.default_rng([call.session.seed % 2**64, bool(table.seed or table.seed2)])
    if call.op.type == "RandomNormal":
        require(dtype_of(table.dtype) == np.float32, "it would write floats into an integer tensor")
        return np.asarray(generator.standard_normal(dims, np.float32) * table.high + table.low)
    require(table.low < table.high or not math.prod(dims), "its lower bound is not below its upper bound")
    draws = np.asarray(generator.random(dims, np.float32) * (table.high - table.low) + table.low)
    return draws if dtype_of(table.dtype) == np.float32 else to_int32(draws).astype(dtype_of(table.dtype))
