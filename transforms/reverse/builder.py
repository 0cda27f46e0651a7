"""Adding ONNX nodes to a graph, with types and shapes inferred, constants folded and repeats shared.

MNN holds booleans and all integers as int32. Here a value keeps whichever of bool, int32 and int64 it came with, and
is cast only where an operator needs another, so that arithmetic on shapes stays in int64.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir import dtypes
from onnx2mnn.transforms.ir.dtypes import BOOL, INT32, INT64, DType
from onnx2mnn.transforms.reverse import folding
from onnx2mnn.transforms.reverse.graph import MOST_ENTRIES, Graph, Node, Sizes, Value, damaged, static
from onnx2mnn.transforms.reverse.inference import infer

Operand: TypeAlias = Value | Sequence[int] | Array | float | None
"""A list is a vector of int64. A number has the type of the first operand."""


class Builder:
    def __init__(self, graph: Graph, opset: int, outer: Builder | None = None) -> None:
        self.graph, self.opset = graph, opset
        self.origin = ""
        """The name of the MNN op that new nodes come from."""
        self._known: ChainMap[object, list[Value]] = outer._known.new_child() if outer else ChainMap()
        self._constants: dict[object, Value] = outer._constants if outer else {}

    def const(self, data: Any, dtype: DType | None = None) -> Value:
        array = np.asarray(data, dtype)
        value = Value(array.dtype, array.shape, array)
        if array.size > MOST_ENTRIES:
            return value
        return self._constants.setdefault((array.dtype, array.shape, array.tobytes()), value)

    def op(self, op_type: str, *operands: Operand, sizes: Sizes | None = None, **attributes: Any) -> Value:
        """`sizes` is the result's shape, where the caller knows more than ONNX's inference does."""
        return self.ops(op_type, 1, *operands, sizes=sizes, **attributes)[0]

    def ops(
        self, op_type: str, count: int, *operands: Operand, sizes: Sizes | None = None, **attributes: Any
    ) -> list[Value]:
        inputs = [self._value(operand, operands[0]) for operand in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {key: item for key, item in attributes.items() if item is not None}
        key = op_type, count, *inputs, repr(attributes)
        if op_type.startswith("Random") or key not in self._known:
            results = infer(op_type, inputs, attributes, count, self.opset)
            if sizes is not None and static(results[0].shape) is None:
                results[0] = Value(results[0].dtype, sizes)
            constant = self._fold(op_type, list(filter(None, inputs)), attributes, results[0])
            self._known[key] = [constant] if constant else self.add(op_type, inputs, attributes, results)
        return self._known[key]

    def add(
        self, op_type: str, inputs: Sequence[Value | None], attributes: dict[str, Any], results: list[Value]
    ) -> list[Value]:
        """Append a node as it is."""
        node = Node(op_type, inputs, attributes, results, self.origin)
        for result in results:
            result.node = node
        self.graph.nodes.append(node)
        return results

    def finish(self, outputs: Sequence[Value]) -> None:
        """Each output of a graph must come from one of its own nodes, and be listed once."""
        free = {value for node in self.graph.nodes for value in node.outputs}
        for x in outputs:
            self.graph.outputs += [x] if x in free else self.add("Identity", [x], {}, [type(x)(x.dtype, x.shape)])
            free.discard(x)

    def _value(self, operand: Operand, first: Operand) -> Value | None:
        if operand is None or isinstance(operand, Value):
            return operand
        if isinstance(operand, int | float):
            return self.const(operand, first.dtype if isinstance(first, Value) else INT64)
        return self.const(operand, None if isinstance(operand, np.ndarray) else INT64)

    def _fold(self, op_type: str, inputs: list[Value], attributes: dict[str, Any], result: Value) -> Value | None:
        if (array := folding.folded(op_type, inputs, attributes, result)) is not None:
            return self.const(array)
        known = result.entries = folding.entries(op_type, inputs, attributes, result)
        return self.const(known, INT64) if known is not None and static(list(known.flat)) is not None else None

    def cast(self, x: Value, dtype: DType) -> Value:
        while x.kind == "Cast" and x.dtype != dtype and _holds(x.dtype, x.args[0].dtype):
            x = x.args[0]
        return x if x.dtype == dtype else self.op("Cast", x, to=dtypes.to_onnx(dtype))

    def number(self, x: Value) -> Value:
        """`x` in a type that has arithmetic."""
        return self.cast(x, INT32) if x.dtype.itemsize == 1 else x

    def truth(self, x: Value) -> Value:
        return self.cast(x, BOOL)

    def index(self, x: Value) -> Value:
        if x.is_float:
            raise damaged("it is given floats in place of integers")
        return self.cast(x, INT64)

    def alike(self, *values: Value) -> list[Value]:
        """The values in one type: the narrowest that holds them all. A small constant takes the type of the others."""
        if len({x.dtype for x in values}) == 1:
            return list(values)
        if any(x.is_float for x in values):
            raise damaged("it mixes floats and integers")
        computed = [x.dtype for x in values if x.const is None or x.const.size > MOST_ENTRIES]
        dtype = np.result_type(*computed) if computed else INT64
        fits = all(x.const is None or (x.const.astype(dtype) == x.const).all() for x in values)
        dtype = dtype if fits and dtype.itemsize != 2 else INT32 if dtype.itemsize < 4 else INT64
        return [self.cast(x, dtype) for x in values]


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether a cast from `narrow` to `wide` changes no value, so that a later cast can skip it."""
    return narrow.kind in "biu" and wide.kind in "iu" and bool(np.can_cast(narrow, wide))
