"""Chooses which tensors are packed as NC4HW4, and converts them where the choice changes."""

from __future__ import annotations

from onnx2mnn.schema.enums import Layout
from onnx2mnn.transforms.ir import Graph, Op, Value
from onnx2mnn.transforms.ir.ops import Relayout, Shape


def lay_out(graph: Graph) -> None:
    """Pack the tensors of image ops, and of the ops between them where possible. Inputs and outputs stay plain."""
    _LayoutPlanner(graph).run()


class _LayoutPlanner:
    def __init__(self, graph: Graph, outer: _LayoutPlanner | None = None) -> None:
        self.graph, self.outer = graph, outer
        self.ops: list[Op] = []
        self.own = {value for op in graph.ops for value in op.outputs}
        self.twins: dict[Value, Value] = {}

    def run(self) -> None:
        for op in self.graph.ops:
            for inner in op.prim.graphs:
                _LayoutPlanner(inner, self).run()
            if op.prim.layout == "packed" or op.prim.packed_operands:
                packed = [i in (op.prim.packed_operands or (0,)) for i in range(len(op.inputs))]
            elif isinstance(op.prim, Shape):
                packed = [self._unpack_if_outer(op.inputs[0]).packed]
            elif op.prim.layout == "either" and self._stays_packed(op):
                packed = [value.rank == 4 for value in op.inputs]
            else:
                packed = [False] * len(op.inputs)
            op.inputs[:] = [self._convert(value, wanted, op) for value, wanted in zip(op.inputs, packed)]
            for output in op.outputs:
                output.packed = any(packed) and op.prim.layout != "plain" and not isinstance(op.prim, Shape)
            self.ops.append(op)
        self.graph.outputs = [self._convert(value, False, value.op) for value in self.graph.outputs]
        self.graph.ops = self.ops

    def _stays_packed(self, op: Op) -> bool:
        """Return whether the op can work packed. Such kernels take only floats, and broadcast one operand at best."""
        if not any(value.packed and value in self.own for value in op.inputs):
            return False
        if not all(value.is_float for value in (*op.inputs, *op.outputs)):
            return False
        return all(x.shape is not None and (x.rank == 4 or (x.size == 1 and x.rank < 4)) for x in op.inputs)

    def _unpack_if_outer(self, value: Value) -> Value:
        """Unpack a value of an outer graph, since a subgraph is passed only plain tensors."""
        if value.packed and value not in self.own and self.outer:
            return self.outer._convert(value, False, value.op)
        return value

    def _convert(self, value: Value, packed: bool, user: Op | None) -> Value:
        """Return `value` packed or plain, converting it at most once."""
        value = self._unpack_if_outer(value)
        if value.packed == packed or user is None:
            return value
        if value not in self.twins:
            prim = Relayout(to=Layout.NC4HW4 if packed else Layout.NCHW)
            self.twins[value] = twin = prim.infer(value)
            self.ops.append(Op(prim, [value], [twin], (value.op if value.op and not packed else user).origin))
        return self.twins[value]
