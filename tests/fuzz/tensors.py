"""An array with what is known of its history, the families of operators, and the kernels that compute them."""

import functools
import math
from typing import NamedTuple

import numpy as np
from onnx import defs, helper

from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from onnx2mnn.runtime_ref.onnx.registry import find_kernel
from tests.support import model_of

HALF, FLOAT, DOUBLE = map(np.dtype, ("float16", "float32", "float64"))


def ops(text):
    return frozenset(text.split())


MOVES = ops("""Identity Reshape Transpose Squeeze Unsqueeze Flatten Concat Split Slice Pad Tile Expand Gather Where
    GatherElements GatherND Trilu DepthToSpace SpaceToDepth Compress Shape Size ConstantOfShape ReverseSequence OneHot
    ScatterND ScatterElements""")
COMPARISONS = ops("Less LessOrEqual Greater GreaterOrEqual Equal IsNaN IsInf")
# Given the same bits, every right implementation of these gives the same bits.
DETERMINED = MOVES | ops("""Floor Ceil Round Sign Abs Neg Relu Clip Max Min ReduceMax ReduceMin TopK MaxPool Cast Mod
    GlobalMaxPool""")
ACTIVATIONS = ops("""Relu Clip Sigmoid Tanh Exp Neg Abs Erf Softplus Elu Selu Celu LeakyRelu HardSigmoid HardSwish Gelu
    Mish Softsign ThresholdedRelu Shrink""")
RECURRENT = ops("RNN GRU LSTM")
LAYERS = RECURRENT | ops("MatMul Gemm Conv ConvTranspose")


class Invalid(Exception):
    """The model is not valid for these inputs, or it is outside what the converter promises."""


def require(condition):
    if not condition:
        raise Invalid


class Tensor(NamedTuple):
    data: np.ndarray
    peak: float
    """The largest magnitude: NaN if it holds a NaN, and else infinite if it holds an infinity."""
    exact: bool = True
    """Whether every right implementation gives these very bits."""
    source: str = "node"
    """Or "input", "constant", "shape", "product" after such a layer, or "rounding" for floats that were made whole."""
    origin: str = "node"
    """Or "constant" if the converter may fold it, or "input" if it may be an input that was only moved or cast."""
    overflowed: bool = False
    """Whether it holds an infinity or a NaN that comes of an overflow."""
    layered: bool = False
    """Whether it may come from a layer."""
    batched: bool = False
    """Whether it comes from an input by plain layers, each sample from the same sample."""
    spoiled: np.ndarray | None = None
    """Where it may be NaN, since a layer before it took a NaN or an infinity: a flag for each sample, or for all."""
    hashed: bool = False
    """Whether it derives from a constant beyond int32, or from a long shift to the left."""
    bounded: bool = False
    """Whether its own operator shows that it fits int32."""


def tensor_of(data, source="node"):
    peak = 0.0
    if data.size:
        peak = float(np.abs(data).max()) if data.dtype.kind == "f" else max(float(data.max()), -float(data.min()))
    hashed = source == "constant" and data.dtype.kind != "f" and peak >= 2**31 - 1
    return Tensor(data, peak, source=source, origin=source, batched=source == "input", hashed=hashed)


def finite_peak(x):
    return x.peak if math.isfinite(x.peak) else float(np.abs(x.data[np.isfinite(x.data)]).max(initial=0))


def compute(node, arrays):
    """The results of a node, by the kernels of the bundled ONNX executor."""
    kernel, defaults = _kernel(node.op)
    count = {"output_count": len(node.outputs)} if node.op in ("Split", "MaxPool", "BatchNormalization") else {}
    try:
        results = kernel(*arrays, **defaults | node.attributes | count)
    except (ValueError, IndexError, ZeroDivisionError, CannotVerifyError) as error:
        raise Invalid from error
    if node.op == "ReduceMean" and not arrays[0].size:  # the standard leaves it open, and ONNX Runtime gives 0
        results = np.zeros_like(results)
    return [np.asarray(y) for y in (results if isinstance(results, tuple) else [results])][: len(node.outputs)]


@functools.cache
def _kernel(op):
    """An operator's kernel, and the defaults of its attributes."""
    if op == "BitShift":
        return lambda x, by, direction: x << by if direction == "LEFT" else x >> by, {}
    defaults = {}
    for name, attribute in defs.get_schema(op, 21).attributes.items():
        if attribute.default_value.type:
            value = helper.get_attribute_value(attribute.default_value)
            value = [_text(item) for item in value] if isinstance(value, list) else _text(value)
            defaults[name] = value
    return find_kernel("", op, 21) or functools.partial(_through_the_executor, op), defaults


def _text(value):
    return value.decode() if isinstance(value, bytes) else value


def _through_the_executor(op, *arrays, **attributes):
    """Run an operator for which the executor borrows a kernel. This way is several times slower."""
    node = helper.make_node(op, [f"x{index}" for index in range(len(arrays))], ["y"], **attributes)
    return OnnxExecutor(model_of("g () => () {}")).run_node(node, arrays)[0]
