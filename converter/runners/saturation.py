"""Finds out whether ONNX Runtime can be the truth for a quantised model on this machine.

On an x86 CPU without VNNI it adds pairs of uint8 by int8 products in 16 bits, which saturate for large codes.
"""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, parser

from onnx2mnn.converter.io.child import ChildFailure
from onnx2mnn.converter.runners.protocol import Runner, RunSettings
from onnx2mnn.onnx_graphs import all_nodes

_PRODUCTS = {
    *("MatMulInteger", "QLinearMatMul", "QLinearConv", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
    *("QAttention", "QGemm", "DynamicQuantizeLSTM"),
}
_PROBE = """<ir_version: 8, opset_import: ["": 13]>
    probe (uint8[2,32] a, int8[32,16] b) => (int32[2,16] y) { y = MatMulInteger(a, b) }"""


def has_integer_products(graph: GraphProto) -> bool:
    return any(node.op_type in _PRODUCTS for node in all_nodes(graph.node))


def saturates(runner: Runner[str | bytes]) -> bool:
    a, b = np.full((2, 32), 255, np.uint8), np.full((32, 16), 127, np.int8)
    try:
        runner.load(parser.parse_model(_PROBE).SerializeToString(), RunSettings())
        return not np.array_equal(runner.run({"a": a, "b": b}, ["y"])["y"], a.astype(np.int32) @ b)
    except ChildFailure:
        return False
