"""Adds ONNX nodes to a graph: it infers types and shapes, folds constants and shares repeated nodes.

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
from onnx2mnn.transforms.reverse.graph import MOST_ENTRIES, OnnxGraph, OnnxNode, OnnxValue, Sizes, damaged, static_sizes
from onnx2mnn.transforms.reverse.inference import infer

Operand: TypeAlias = OnnxValue | Sequence[int] | Array | float | None
"""A list is a vector of int64. A number has the type of the first operand."""


class OnnxBuilder:
    def __init__(self, graph: OnnxGraph, opset: int, outer: OnnxBuilder | None = None) -> None:
        self.graph, self.opset = graph, opset
        self.origin = ""
        """The name of the MNN op that new nodes come from."""
        self._known: ChainMap[object, list[OnnxValue]] = outer._known.new_child() if outer else ChainMap()
        self._constants: dict[object, OnnxValue] = outer._constants if outer else {}

    def const(self, data: Any, dtype: DType | None = None) -> OnnxValue:
        array = np.asarray(data, dtype)
        value = OnnxValue(array.dtype, array.shape, array)
        if array.size > MOST_ENTRIES:
            return value
        return self._constants.setdefault((array.dtype, array.shape, array.tobytes()), value)

    def op(self, op_type: str, *operands: Operand, sizes: Sizes | None = None, **attributes: Any) -> OnnxValue:
        """Add a node, and return its one result.

        `sizes` is the result's shape, where the caller knows more than ONNX's inference does.
        """
        return self.ops(op_type, 1, *operands, sizes=sizes, **attributes)[0]

    def ops(
        self, op_type: str, count: int, *operands: Operand, sizes: Sizes | None = None, **attributes: Any
    ) -> list[OnnxValue]:
        inputs = [self._to_value(operand, operands[0]) for operand in operands]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {key: item for key, item in attributes.items() if item is not None}
        key = op_type, count, *inputs, repr(attributes)
        if op_type.startswith("Random") or key not in self._known:
            results = infer(op_type, inputs, attributes, count, self.opset)
            if sizes is not None and static_sizes(results[0].shape) is None:
                results[0] = OnnxValue(results[0].dtype, sizes)
            constant = self._fold(op_type, list(filter(None, inputs)), attributes, results[0])
            self._known[key] = [constant] if constant else self.add(op_type, inputs, attributes, results)
        return self._known[key]

    def add(
        self, op_type: str, inputs: Sequence[OnnxValue | None], attributes: dict[str, Any], results: list[OnnxValue]
    ) -> list[OnnxValue]:
        """Append a node as it is."""
        node = OnnxNode(op_type, inputs, attributes, results, self.origin)
        for result in results:
            result.node = node
        self.graph.nodes.append(node)
        return results

    def finish(self, outputs: Sequence[OnnxValue]) -> None:
        """Set the graph's outputs.

        Any that is listed twice, or comes from none of the graph's own nodes, gets an Identity.
        """
        free = {value for node in self.graph.nodes for value in node.outputs}
        for x in outputs:
            self.graph.outputs += [x] if x in free else self.add("Identity", [x], {}, [type(x)(x.dtype, x.shape)])
            free.discard(x)

    def _to_value(self, operand: Operand, first: Operand) -> OnnxValue | None:
        if operand is None or isinstance(operand, OnnxValue):
            return operand
        if isinstance(operand, int | float):
            return self.const(operand, first.dtype if isinstance(first, OnnxValue) else INT64)
        return self.const(operand, None if isinstance(operand, np.ndarray) else INT64)

    def _fold(
        self, op_type: str, inputs: list[OnnxValue], attributes: dict[str, Any], result: OnnxValue
    ) -> OnnxValue | None:
        if (array := folding.fold_constants(op_type, inputs, attributes, result)) is not None:
            return self.const(array)
        known = result.entries = folding.fold_sizes(op_type, inputs, attributes, result)
        return self.const(known, INT64) if known is not None and static_sizes(list(known.flat)) is not None else None

    def cast(self, x: OnnxValue, dtype: DType) -> OnnxValue:
        while x.kind == "Cast" and x.dtype != dtype and _is_lossless_cast(x.dtype, x.args[0].dtype):
            x = x.args[0]
        return x if x.dtype == dtype else self.op("Cast", x, to=dtypes.to_onnx(dtype))

    def to_number(self, x: OnnxValue) -> OnnxValue:
        """Cast `x` to a type that has arithmetic."""
        return self.cast(x, INT32) if x.dtype.itemsize == 1 else x

    def to_bool(self, x: OnnxValue) -> OnnxValue:
        return self.cast(x, BOOL)

    def to_index(self, x: OnnxValue) -> OnnxValue:
        if x.is_float:
            raise damaged("it is given floats in place of integers")
        return self.cast(x, INT64)

    def promote(self, *values: OnnxValue) -> list[OnnxValue]:
        """Cast the values to the narrowest type that holds them all. A small constant takes the type of the others."""
        if len({x.dtype for x in values}) == 1:
            return list(values)
        if any(x.is_float for x in values):
            raise damaged("it mixes floats and integers")
        computed = [x.dtype for x in values if x.const is None or x.const.size > MOST_ENTRIES]
        dtype = np.result_type(*computed) if computed else INT64
        fits = all(x.const is None or (x.const.astype(dtype) == x.const).all() for x in values)
        dtype = dtype if fits and dtype.itemsize != 2 else INT32 if dtype.itemsize < 4 else INT64
        return [self.cast(x, dtype) for x in values]


def _is_lossless_cast(wide: DType, narrow: DType) -> bool:
    """Return whether a cast from `narrow` to `wide` changes no value, so that a later cast can skip it."""
    return narrow.kind in "biu" and wide.kind in "iu" and bool(np.can_cast(narrow, wide))
