"""Kinds of ONNX operator, by how they treat a rounding error."""

from __future__ import annotations

from onnx import NodeProto

QUANTISERS = {
    *("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "QGemm", "QLinearAdd", "QLinearConv"),
    *("QLinearMatMul", "QLinearMul", "QuantizeLinear"),
}
DISCONTINUOUS = QUANTISERS | {
    *("ArgMax", "ArgMin", "Bernoulli", "Cast", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax"),
    *("Less", "LessOrEqual", "MaxPool", "Mod", "Multinomial", "NonMaxSuppression", "NonZero", "Round", "Shrink"),
    *("Sign", "ThresholdedRelu", "TopK", "Unique"),
}
"""Operators whose result can jump when an operand moves by a hair."""
EXACT = (DISCONTINUOUS - QUANTISERS) | {
    *("Abs", "CastLike", "Clip", "Compress", "Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Dropout"),
    *("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "GlobalMaxPool", "Identity", "If", "Loop", "Max"),
    *("Min", "Neg", "OneHot", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "Scan", "ScatterElements"),
    *("ScatterND", "SequenceAt", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu"),
    *("Unsqueeze", "Where"),
}
"""Operators that only move, choose or compare values, and so add no rounding of their own."""
WEIGHTED = ("Conv", "Gemm", "MatMul", "Attention", "LSTM", "GRU", "RNN")
"""Words in the names of the operators that do a model's heavy work."""


def is_sum(node: NodeProto) -> bool:
    """Whether each result is a sum of many terms."""
    words = (*WEIGHTED, "Reduce", "Norm", "Pool", "Einsum", "CumSum", "DFT", "STFT")
    return any(word in node.op_type for word in words)
