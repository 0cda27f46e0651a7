"""Primitives that run subgraphs. Only the runtime's Module API runs them."""

from __future__ import annotations

from typing import ClassVar

from onnx2mnn.transforms.ir.graph import Graph, Value
from onnx2mnn.transforms.ir.ops.primitive import Primitive, Result


class Control(Primitive):
    pure: ClassVar[bool] = False
    results: tuple[Result, ...]

    @property
    def shape_operands(self) -> None:
        return None

    def infer(self, *inputs: Value) -> list[Value]:
        return [Value(*result) for result in self.results]


class If(Control):
    """Operand: the condition. The branches have no inputs."""

    then: Graph
    otherwise: Graph

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise


class Loop(Control):
    """Operands: trip count, condition, carried values. Results: the final carried values, then the stacked ones.

    The body takes the iteration, the condition and the carried values. It gives the next condition, the next carried
    values and the values to stack. With values to stack it must run at least once.
    """

    body: Graph

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)
