"""Evaluate a case in NumPy, to see that it stays inside the promise and how much rounding can move its outputs.

The kernels are those of the bundled ONNX executor. They steer the generator, and are not the truth.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from onnx import defs, helper

from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from onnx2mnn.runtime_ref.onnx.registry import find_kernel
from tests.support import model_of

MOST_TRIPS = 8


def _ops(text):
    return frozenset(text.split())


MOVES = _ops("""Identity Reshape Transpose Squeeze Unsqueeze Flatten Concat Split Slice Pad Tile Expand Gather Where
    GatherElements GatherND Trilu DepthToSpace SpaceToDepth Compress Shape Size ConstantOfShape ReverseSequence OneHot
    ScatterND ScatterElements""")
COMPARISONS = _ops("Less LessOrEqual Greater GreaterOrEqual Equal IsNaN IsInf")
# Given the same bits, every right implementation of these gives the same bits.
DETERMINED = MOVES | _ops("""Floor Ceil Round Sign Abs Neg Relu Clip Max Min ReduceMax ReduceMin TopK MaxPool Cast Mod
    GlobalMaxPool""")
# These are exact in any order of evaluation if their operands and results are small multiples of 1/64.
SUMS_OF_PRODUCTS = _ops("""Add Sub Mul Sum ReduceSum ReduceL1 ReduceSumSquare CumSum MatMul Gemm Einsum Conv Range
    ConvTranspose""")
MAY_OVERFLOW = SUMS_OF_PRODUCTS | _ops("ReduceProd Pow ScatterND ScatterElements")

# The operators for which docs/limits.md promises a result on each kind of extreme operand.
TAKE_NAN = MOVES | COMPARISONS | _ops("Add Sub Mul Div Neg Floor Ceil Round Softmax")
TAKE_INFINITY = TAKE_NAN | _ops("Max Min ReduceMax ReduceMin ReduceSum Relu Clip Abs Sigmoid Tanh Exp")
BECOME_RELU = _ops("Relu Clip Max")
# Others would overflow or underflow in one order of evaluation and not in another.
TAKE_HUGE = MOVES | COMPARISONS | _ops("Floor Ceil Round Neg Abs Max Min ReduceMax ReduceMin Mod Cast GridSample")
HUGE = 1e6
FINITE_MASK = -1e9
# These turn NaN into a number. If the model made that NaN itself, IsNaN of their result still sees it.
HIDE_NAN = _ops("Relu Clip Abs Sign Sigmoid Tanh Exp")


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
    """Or "input", "constant", or "rounding" for floats that their operator has made whole."""
    stray: bool = False
    """Whether it holds an infinity or a NaN that comes from none of a mask, Log and Sqrt."""
    only_for_is_nan: bool = False
    """Whether it holds a NaN that the runtime's kernel drops. Only IsNaN is promised to see that."""


def tensor_of(data, source="node"):
    peak = 0.0
    if data.size:
        peak = float(np.abs(data).max()) if data.dtype.kind == "f" else max(float(data.max()), -float(data.min()))
    return Tensor(data, peak, source=source, stray=source == "input" and not math.isfinite(peak))


class Evaluator:
    """Runs nodes on a dict of tensors. With `noise`, a generator, it adds rounding errors to all that is not exact."""

    def __init__(self, types, noise=None):
        self.types, self.noise = types, noise

    def run_case(self, case):
        """All values of the main graph, for each call."""
        constants = {name: tensor_of(data, "constant") for name, data in case.constants.items()}
        scopes = [constants | {name: tensor_of(x, "input") for name, x in feeds.items()} for feeds in case.calls]
        with np.errstate(all="ignore"):
            for scope in scopes:
                require(not any(y.only_for_is_nan for y in self.run_graph(case.graph, scope)))
        return scopes

    def run_graph(self, graph, scope):
        for node in graph.nodes:
            scope.update(zip(node.outputs, self.run_node(node, scope)))
        return [scope[name] for name in graph.outputs]

    def run_node(self, node, scope):
        inputs = [scope[name] if name else None for name in node.inputs]
        if node.op == "If":
            require(inputs[0].data.size == 1)
            return self._run_body(node.attributes["then_branch" if inputs[0].data else "else_branch"], scope)
        if node.op == "Loop":
            return self._loop(node.attributes["body"], scope, *inputs)
        given = [x for x in inputs if x is not None]
        _check_operands(node, given)
        outputs = [tensor_of(y) for y in _compute(node, [x and x.data for x in inputs])]
        if outputs[0].data.dtype.kind != "f":
            _check_integers(node, inputs, outputs[0])
            return outputs
        exact = _is_exact(node, given, outputs[0])
        if node.op in ("Floor", "Ceil", "Round") or (node.op == "Cast" and given[0].data.dtype.kind != "f"):
            outputs = [outputs[0]._replace(source="rounding")]
        if not exact and self.noise and node.op not in DETERMINED:
            outputs = [tensor_of(self._rounded_otherwise(node, inputs))]
        if exact and math.isfinite(outputs[0].peak) and len(outputs) == 1:
            return outputs
        return [_with_facts(node, given, y, exact) if y.data.dtype.kind == "f" else y for y in outputs]

    def _run_body(self, body, scope, *arguments):
        results = self.run_graph(body, scope | dict(zip(body.inputs, arguments, strict=True)))
        require(not any(y.only_for_is_nan for y in results))
        for name, value in zip((*body.inputs, *body.outputs), (*arguments, *results)):
            if name in self.types:
                dtype, sizes = self.types[name]
                require(value.data.dtype == dtype and value.data.ndim == len(sizes))
                require(all(size in (None, actual) for size, actual in zip(sizes, value.data.shape)))
        return [y._replace(source="node") for y in results]

    def _loop(self, body, scope, trips, going, *state):
        rows, going = [], going or tensor_of(np.array(True))
        while (trips is None or len(rows) < trips.data) and going.data:
            require(len(rows) < MOST_TRIPS)
            going, *results = self._run_body(body, scope, tensor_of(np.array(len(rows))), going, *state)
            require(going.data.size == 1)
            state = results[: len(state)]
            rows.append(results[len(state) :])
        stacked = []
        for index, name in enumerate(body.outputs[1 + len(state) :]):
            parts = [row[index] for row in rows]
            if parts:
                require(len({part.data.shape for part in parts}) == 1)
                facts = {"exact": all(part.exact for part in parts), "stray": any(part.stray for part in parts)}
                stacked.append(tensor_of(np.stack([part.data for part in parts]))._replace(**facts))
            else:  # ONNX gives such an output a shape only through the body's declaration
                require(name in self.types and None not in self.types[name][1])
                stacked.append(tensor_of(np.zeros((0, *self.types[name][1]), self.types[name][0])))
        return [*(x._replace(source="node") for x in state), *stacked]

    def _rounded_otherwise(self, node, inputs):
        """The result with the errors of another right kernel: a few last bits of each operand, and of the result."""

        def jitter(shape, size):
            return self.noise.uniform(-size, size, shape)

        def moved(x):
            return np.asarray(x * (1 + jitter(x.shape, 5e-7)), x.dtype) if x.dtype.kind == "f" else x

        y = _compute(node, [x and moved(x.data) for x in inputs])[0]
        floor = min(np.abs(y[np.isfinite(y)]).max(initial=0), 1e4) * (2e-5 if "Conv" in node.op else 1e-6) + 2e-7
        if node.op in ("Softmax", "Exp", "Sigmoid"):  # a masked entry is exactly 0, but one that underflows need not be
            floor = (2e-7 if node.op == "Sigmoid" else 1e-36) * (inputs[0].data != -np.inf)
        return np.asarray(y * (1 + jitter(y.shape, 4e-6)) + floor * jitter(y.shape, 1), y.dtype)


@functools.cache
def _kernel(op):
    """An operator's kernel, and the defaults of its attributes."""
    defaults = {}
    for name, attribute in defs.get_schema(op, 21).attributes.items():
        if attribute.default_value.type:
            value = helper.get_attribute_value(attribute.default_value)
            defaults[name] = value.decode() if isinstance(value, bytes) else value
    return find_kernel("", op, 21) or functools.partial(_through_the_executor, op), defaults


def _through_the_executor(op, *arrays, **attributes):
    """Run an operator for which the executor borrows a kernel. This way is several times slower."""
    node = helper.make_node(op, [f"x{index}" for index in range(len(arrays))], ["y"], **attributes)
    return OnnxExecutor(model_of("g () => () {}")).run_node(node, arrays)[0]


def _compute(node, arrays):
    kernel, defaults = _kernel(node.op)
    count = {"output_count": len(node.outputs)} if node.op in ("Split", "MaxPool", "BatchNormalization") else {}
    try:
        results = kernel(*arrays, **defaults | node.attributes | count)
    except (ValueError, IndexError, ZeroDivisionError, CannotVerifyError) as error:
        raise Invalid from error
    return [np.asarray(y) for y in (results if isinstance(results, tuple) else [results])][: len(node.outputs)]


def _check_operands(node, inputs):
    op = "Sum" if "reduction" in node.attributes else node.op
    for x in inputs:
        require(op == "IsNaN" or not x.only_for_is_nan)
        if x.data.dtype.kind == "f" and not x.peak <= HUGE:
            finite = np.isfinite(x.data) & ((x.data != FINITE_MASK) | ("MaxPool" not in op))
            require(op in TAKE_HUGE or np.abs(x.data[finite]).max(initial=0) <= HUGE)
            if np.isinf(x.data).any():
                require(op in TAKE_INFINITY and not (x.stray and op in BECOME_RELU))
            if math.isnan(x.peak):
                require(op in TAKE_NAN or (op in HIDE_NAN and not x.stray) or _is_plain_extreme(op, inputs))
    if op == "Mul" and not all(math.isfinite(x.peak) for x in inputs):
        require(all(x.exact or x.data.all() for x in inputs))  # infinity times what may or may not round to 0
    elif op in ("Div", "Mod"):
        # The sign of a computed zero is not promised, and it decides the sign of the quotient.
        divisor = inputs[1]
        require(divisor.data.all() or (op == "Div" and divisor.data.dtype.kind == "f" and divisor.source == "input"))
    elif op == "Cast" and inputs[0].data.dtype.kind == "f" and inputs[0].data.size:
        dtype = helper.tensor_dtype_to_np_dtype(node.attributes["to"])
        if dtype.kind in "iu":
            require(np.iinfo(dtype).min <= inputs[0].data.min() and inputs[0].peak < min(np.iinfo(dtype).max, 2**31))
    elif op == "Concat":  # the standard wants equal sizes of an empty operand too, though ONNX Runtime does not look
        require(len({tuple(np.delete(x.data.shape, node.attributes["axis"])) for x in inputs}) == 1)
    elif op == "Reshape":
        require(node.attributes.get("allowzero") or inputs[1].source == "constant" or inputs[1].data.all())
    elif op.startswith("Scatter"):
        require(_are_distinct(node, *(x.data for x in inputs[:2])))


def _is_plain_extreme(op, inputs):
    """Whether it is a Max or Min with a constant that cannot turn into a Relu or Clip, and so keeps a NaN."""
    return op in ("Max", "Min") and any(x.source == "constant" and x.data.size and np.ptp(x.data) > 0 for x in inputs)


def _are_distinct(node, data, indices):
    """Whether a scatter writes each place once. ONNX does not say which of two writes wins."""
    if not indices.size:
        return True
    if node.op == "ScatterND":
        places = (indices % data.shape[: indices.shape[-1]]).reshape(-1, indices.shape[-1])
        return len(np.unique(places, axis=0)) == len(places)
    axis = node.attributes["axis"]
    return np.diff(np.sort(indices % max(data.shape[axis], 1), axis), axis=axis).all()


def _check_integers(node, inputs, y):
    """The runtime computes wide integers in int32, so their true values must fit it. Narrow ones wrap."""
    dtype = y.data.dtype
    if dtype.itemsize >= 4:
        require(y.peak < 2**31 - 1)
        if node.op in MAY_OVERFLOW and (node.op in ("ReduceProd", "Pow") or any(x and x.peak > 500 for x in inputs)):
            operands = [x and x.data for x in inputs]
            widened = (0, 2) if node.op.startswith("Scatter") else range(len(operands))
            for index in (0,) if node.op.startswith(("Reduce", "CumSum")) else widened:
                operands[index] = operands[index].astype(np.float64)
            require(tensor_of(_compute(node, operands)[0]).peak < 2**31 - 1)


def _is_on_grid(x):
    if x.data.dtype.kind != "f":
        return True
    data = x.data if math.isfinite(x.peak) else x.data[np.isfinite(x.data)]
    return (x.peak < 2**14 or np.abs(data).max(initial=0) < 2**14) and not np.fmod(data, 1 / 64).any()


def _is_exact(node, inputs, y):
    if not all(x.exact for x in inputs):
        return False
    if node.op in ("Div", "ReduceMean"):  # a quotient of exact values is rounded once, as IEEE 754 says
        return all(map(_is_on_grid, inputs)) and (node.op == "Div" or inputs[0].peak * inputs[0].data.size < 2**17)
    if node.op == "Softmax":
        return y.data.shape[node.attributes["axis"]] == 1
    if node.op == "Conv" and min(inputs[1].data.shape[2:]) > 1 and min(inputs[1].data.shape[:2]) > 1:
        # The runtime may choose Winograd's method, which we prevent only for sums of whole numbers.
        whole = inputs[0].source == "rounding" and not any((x.data % 1).any() for x in inputs)
        return whole and y.peak < 2**14 and inputs[1].source == "constant"
    if node.op in SUMS_OF_PRODUCTS or "reduction" in node.attributes:
        cancels = node.op not in ("Add", "Sub", "Mul") and math.prod(max(x.peak, 1) for x in inputs[:2]) > 2**14
        return not cancels and all(map(_is_on_grid, [*inputs, y]))
    return node.op in DETERMINED


def _with_facts(node, inputs, y, exact):
    if math.isfinite(y.peak):
        return y._replace(exact=exact)
    makes_them = node.op not in MOVES | {"Log", "Sqrt"} and all(math.isfinite(x.peak) for x in inputs)
    stray = makes_them or node.op == "Div" or any(x.stray for x in inputs)
    hides = node.op == "Softmax" or (node.op in HIDE_NAN and math.isnan(y.peak))
    return y._replace(exact=exact, stray=stray, only_for_is_nan=hides)
