"""Lists the operators that are left to `onnx.reference`.

An operator is listed only if the differential tests find the library right on it, or, where ONNX Runtime has no kernel,
the standard's own tests do. None of them sizes its result by the value of an input.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping

from onnx import AttributeProto, NodeProto, defs

from onnx2mnn import limits
from onnx2mnn.runtime_ref.onnx.registry import Kernel

TRUSTED = {
    *("BitCast", "BitShift", "CausalConvWithState", "Compress", "DepthToSpace", "DequantizePacked", "Det"),
    *("EyeLike", "ImageDecoder", "LinearAttention", "LogCumSumExp", "NegativeLogLikelihoodLoss", "Pack"),
    *("RegexFullMatch", "SoftmaxCrossEntropyLoss", "SpaceToDepth", "StringConcat", "StringNormalizer"),
    *("StringSplit", "TensorScatter", "Trilu", "Unpack"),
}
if defs.onnx_opset_version() < limits.NEWEST_OPSET:  # older releases count an ignored target whose score is infinite
    TRUSTED -= {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}


def load_kernel(domain: str, node: NodeProto, attributes: Mapping[str, AttributeProto], opset: int) -> Kernel | None:
    """Return the library's operator for a node, as a function of the inputs alone."""
    if domain or node.op_type not in TRUSTED or opset > limits.NEWEST_OPSET:
        return None
    library = importlib.import_module("onnx.reference.ops")  # slow, and seldom needed
    resolved = NodeProto(op_type=node.op_type, input=node.input, output=node.output, attribute=attributes.values())
    for attribute, name in zip(resolved.attribute, attributes):
        attribute.name = name
    settings = {"opsets": {domain: opset}, "new_ops": {}, "log": lambda *_: None}
    run: Kernel = library.load_op(domain, node.op_type, opset)(resolved, settings).run
    return run
