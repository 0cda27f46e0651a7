"""Sorts ONNX operators by how they treat a rounding error."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx import NodeProto, TensorProto

from onnx2mnn.converter.load.cutting import list_reads
from onnx2mnn.onnx_graphs import subgraphs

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
LINEAR = {"AveragePool", "Conv", "ConvTranspose", "CumSum", "Einsum", "Gemm", "MatMul", "ReduceMean", "ReduceSum"}
"""Sums of products, which give the total size of their terms when they are run on magnitudes."""

_MAGNIFIERS = {"Acos", "Acosh", "Asin", "Atanh", "Inverse", "Log", "Reciprocal", "ReduceLogSum", "Sqrt", "Tan"}
_DECIDED_TYPES = {code for name, code in TensorProto.DataType.items() if "INT" in name or name == "BOOL"}


def is_sum(node: NodeProto) -> bool:
    """Tell whether each result is a sum of many terms."""
    words = (*WEIGHTED, "Reduce", "Norm", "Pool", "Einsum", "CumSum", "DFT", "STFT")
    return any(word in node.op_type for word in words)


class NodeRoles:
    """Tells what the nodes of one graph can do to a rounding error, given the inputs that are `fed`."""

    def __init__(self, nodes: Sequence[NodeProto], fed: Iterable[str]) -> None:
        self._data = set(fed)
        self._sizes: list[NodeProto] = []
        """The nodes that compute from sizes and constants alone, in order."""
        self._classify(nodes)
        self._deciding_sizes: set[str] = set()
        for node in reversed(self._sizes):
            if _jumps(node) or not self._deciding_sizes.isdisjoint(node.output):
                self._deciding_sizes.update(filter(None, node.output))
                self._deciding_sizes.update(name for name in list_reads(node) if name not in self._data)

    def _classify(self, nodes: Sequence[NodeProto]) -> None:
        for node in nodes:
            for graph in subgraphs(node):
                self._data.update(info.name for info in graph.input)
                self._classify(graph.node)
            is_random = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
            if node.op_type in ("Shape", "Size") or (self._data.isdisjoint(list_reads(node)) and not is_random):
                self._sizes.append(node)
            else:
                self._data.update(filter(None, node.output))

    def is_step(self, node: NodeProto) -> bool:
        """Tell whether rounding can make the node's result jump.

        What follows from sizes and constants has one answer.
        """
        return _jumps(node) and not self.must_be_exact(node)

    def must_be_exact(self, node: NodeProto) -> bool:
        """Tell whether the node works on sizes and constants which are then cast, floored or compared."""
        return not self._deciding_sizes.isdisjoint(node.output) and self._data.isdisjoint(node.output)

    def can_magnify(self, node: NodeProto) -> bool:
        """Tell whether the node divides by data or takes a root, a logarithm or the like: its slope has no bound."""
        if node.op_type in ("Div", "Pow"):
            return node.input[node.op_type == "Div"] in self._data
        normalises = "Normalization" in node.op_type and node.op_type != "BatchNormalization"
        return (normalises or node.op_type in _MAGNIFIERS) and node.input[0] in self._data


def _jumps(node: NodeProto) -> bool:
    """Tell whether the operator is discontinuous. A cast to a float type only rounds."""
    if node.op_type == "Cast":
        return any(attribute.name == "to" and attribute.i in _DECIDED_TYPES for attribute in node.attribute)
    return node.op_type in DISCONTINUOUS
