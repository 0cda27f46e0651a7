"""The operators that are left to `onnx.reference`.

An operator is listed only if the differential tests find the library right on it, or, where ONNX Runtime has no kernel,
the standard's own tests do. None of them sizes its result by the value of an input.
"""

from __future__ import annotations

from collections.abc import Mapping

from onnx import AttributeProto, NodeProto

from onnx2mnn import limits
from onnx2mnn.runtime_ref.onnx.registry import Kernel

TRUSTED = frozenset(
    {
        *("BitCast", "BitShift", "CausalConvWithState", "Compress", "DepthToSpace", "DequantizePacked", "Det"),
        *("EyeLike", "GroupedMatMul", "ImageDecoder", "LinearAttention", "LogCumSumExp", "NegativeLogLikelihoodLoss"),
        *("Pack", "RegexFullMatch", "SoftmaxCrossEntropyLoss", "SpaceToDepth", "StringConcat", "StringNormalizer"),
        *("StringSplit", "TensorScatter", "TfIdfVectorizer", "Trilu", "Unpack"),
    }
)


def library_kernel(node: NodeProto, attributes: Mapping[str, AttributeProto], opset: int) -> Kernel | None:
    """The library's operator for a node of the default domain, as a function of the inputs alone."""
    if node.op_type not in TRUSTED or opset > limits.NEWEST_OPSET:
        return None
    from onnx.reference.ops import load_op  # slow to import, and few models need it

    resolved = NodeProto(op_type=node.op_type, input=node.input, output=node.output, attribute=attributes.values())
    for attribute, name in zip(resolved.attribute, attributes):
        attribute.name = name
    operator = load_op("", node.op_type, opset)(
        resolved, {"opsets": {"": opset}, "new_ops": {}, "log": lambda *_: None}
    )
    run: Kernel = operator.run
    return run
