"""Which results are exact, and how far the rounding of a right kernel can move the others."""

import math

import numpy as np
from onnx import TensorProto

from tests.fuzz.tensors import DETERMINED, DOUBLE, FLOAT, LAYERS, MOVES, compute, finite_peak, ops

# These are exact in any order of evaluation if their operands and results are small multiples of 1/64.
SUMS_OF_PRODUCTS = ops("""Add Sub Mul Sum ReduceSum ReduceL1 ReduceSumSquare CumSum MatMul Gemm Einsum Conv Range
    ConvTranspose""")
# The error of these follows the size of their terms, so it is 0 where every term is.
SUMS = ops("ReduceSum ReduceMean CumSum MatMul Gemm Conv ConvTranspose AveragePool GlobalAveragePool")
# The error of these follows the size of their result.
RELATIVE = ops("Add Sub Mul Div Reciprocal Sqrt Tanh Cast Mod ReduceL1 ReduceL2 ReduceSumSquare LeakyRelu PRelu")
KEEP_DOUBLES = ops("""Add Sub Mul Div Sqrt Mod ReduceSum ReduceMean CumSum MatMul Exp Log Sin Cos Pow Tanh Sigmoid
    Softmax LayerNormalization""")
MASK = -1e8
"""A score that is this far down has a weight of exactly 0."""
FEW_TERMS = 16


def is_exact(node, inputs, y):
    """Whether every right implementation gives the very bits of the float `y`."""
    op, x = node.op, inputs[0]
    if not all(x.exact for x in inputs):
        return False
    if op == "Cast":  # a number in two parts may be rounded twice
        return x.data.dtype.kind == "f" or x.peak <= (2**40 if y.data.dtype == DOUBLE else 2**31)
    if y.data.dtype == DOUBLE and (op not in DETERMINED or op == "Mod"):
        return op in ("Add", "Sub", "Mul", "Mod") and all(_is_on_grid(x, 2**34) for x in [*inputs, y])
    if op in ("Div", "ReduceMean"):  # a quotient of exact values is rounded once, as IEEE 754 says
        return all(map(_is_on_grid, inputs)) and (op == "Div" or x.peak * x.data.size < 2**17)
    if op == "Sqrt":  # and so is a root
        return _is_on_grid(y) and np.array_equal(np.square(y.data, dtype=DOUBLE), x.data)
    if op in ("Exp", "Cos"):
        return not x.data.any()
    if op == "Softmax":
        return y.data.shape[node.attributes["axis"]] == 1
    if _may_use_winograd(node, inputs):  # we keep sums of whole numbers from it if a later operator can tell
        whole = op == "Conv" and x.source == "rounding" and not any((x.data % 1).any() for x in inputs)
        return whole and y.peak < 2**14 and inputs[1].source == "constant"
    if op in SUMS_OF_PRODUCTS or "reduction" in node.attributes:
        cancels = op not in ("Add", "Sub", "Mul") and math.prod(max(x.peak, 1) for x in inputs[:2]) > 2**14
        return not cancels and all(map(_is_on_grid, [*inputs, y]))
    return op in DETERMINED


def _is_on_grid(x, limit=2**14):
    if x.data.dtype.kind != "f":
        return True
    data = x.data if math.isfinite(x.peak) else x.data[np.isfinite(x.data)]
    return finite_peak(x) < limit and not np.fmod(data, 1 / 64).any()


def _may_use_winograd(node, inputs):
    """A ConvTranspose may be written as one convolution of stride 1 for each phase."""
    if "Conv" not in node.op or not inputs[0].layered:
        return False
    kernel, strides = inputs[1].data.shape[2:], node.attributes.get("strides", [1])
    return min(kernel) > 1 and (node.op == "ConvTranspose" or max(strides) == 1)


def exposed_names(graph, outputs):
    """The values that reach one of `outputs` by a way on which there is no layer."""
    exposed = set(outputs)
    for node in reversed(graph.nodes):
        if exposed.intersection(node.outputs) and node.op not in LAYERS | {"Shape", "Size"}:
            exposed.update(node.inputs, *(exposed_names(body, body.outputs) for body in node.bodies.values()))
    return exposed


def _scaled_names(graph):
    """The values that are multiplied by something, at once or after moves and sums."""
    scaled = set()
    for node in reversed(list(graph.all_nodes())):
        passes_on = node.op in MOVES | {"Add", "Sub"} and scaled.intersection(node.outputs)
        if passes_on or node.op in ("Mul", "Div", "BatchNormalization"):
            scaled.update(node.inputs)
    return scaled


class Noise:
    """The errors of another right kernel: a few last bits of each operand, and of the result.

    Two of one seed and opposite signs err in opposite directions, so one of them always breaks a tie the other way.
    One that `finds_zeros` gives 0 for a result that is smaller than its error. Random errors never hit that very
    number, at which a reciprocal or a logarithm is furthest off. One that `is_sharp` has only the errors that do not
    shrink with a result, as a kernel has whose operands came out exact: a cosine may then be 1.
    """

    def __init__(self, graph, seed, sign, finds_zeros=False, is_sharp=False):
        self.is_sharp = is_sharp
        self.random, self.sign, self.finds_zeros = np.random.default_rng(seed), sign, finds_zeros
        self.exposed, self.scaled = exposed_names(graph, graph.outputs), _scaled_names(graph)

    def rounds_weights(self, node, inputs):
        """Whether a later factor may be folded into a layer's weights, after which a large offset does not cancel."""
        return node.op in LAYERS and node.outputs[0] in self.scaled and max(x.peak for x in inputs) > 50

    def results_of(self, node, inputs):
        long = inputs[0].data.dtype == DOUBLE and node.op in KEEP_DOUBLES
        long = long or node.attributes.get("to") == TensorProto.DOUBLE
        before, after = (2.0**-44, 2.0**-44) if long else (5e-7, 4e-6)
        before, after = (0, 0) if self.is_sharp else (before, after)
        moved = [x and (self._moved(x.data, before) if x.data.dtype.kind == "f" else x.data) for x in inputs]
        return [self._moved(y, after, self._floor(node, inputs, y, long)) for y in compute(node, moved)]

    def _moved(self, x, share, floor=0.0):
        jitter = self.sign * self.random.uniform(-1, 1, (2, *x.shape))
        most = np.finfo(FLOAT).max
        moved = np.clip(x * (1 + share * jitter[0]) + floor * jitter[1], -most, most)
        if self.finds_zeros:
            moved = np.where(np.abs(x) < floor, 0, moved)
        return np.where(np.isfinite(x), moved, x).astype(x.dtype)

    def _floor(self, node, inputs, y, long):
        """The error that does not shrink with the result."""
        op, x = node.op, inputs[0].data
        peak = np.abs(y[np.isfinite(y)]).max(initial=0)
        if op in SUMS:
            sizes = [z and (_sizes(z.data) if z.data.dtype.kind == "f" else z.data) for z in inputs]
            terms = np.abs(compute(node, sizes)[0])
            if long:
                few = op != "MatMul" and x.size <= FEW_TERMS
                return terms * 2.0 ** (-44 if few else -34)
            hidden = node.outputs[0] not in self.exposed and _may_use_winograd(node, inputs)
            return 2e-7 * terms + hidden * 1e-4 * terms.max(initial=0)
        if op in RELATIVE and not (long and op == "Tanh"):
            return 1e-37 * (y != 0)
        if op in ("Softmax", "Exp", "Sigmoid"):  # a masked entry is exactly 0, but one that underflows need not be
            scores = x - x.max(node.attributes["axis"], keepdims=True, initial=-np.inf) if op == "Softmax" else x
            return (1e-36 if op != "Sigmoid" else 2.0**-44 if long else 2e-7) * (scores > MASK)
        return 2.0**-44 * (1 + peak) if long else 2e-7 + 1e-6 * min(peak, 1e4)


def _sizes(x):
    return np.where(np.isfinite(x), np.abs(x), 0).astype(x.dtype)
