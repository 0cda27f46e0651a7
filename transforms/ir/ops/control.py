"""Defines the primitives that run subgraphs. Only the runtime's Module API runs them."""

from __future__ import annotations

from onnx2mnn.transforms.ir.graph import Graph
from onnx2mnn.transforms.ir.ops.inference import Declared


class Control(Declared):
    pure = False
    shape_operands = None


class If(Control):
    """Runs one of two branches, which have no inputs. Its operand is the condition."""

    then: Graph
    otherwise: Graph

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise


class Loop(Control):
    """Runs a body repeatedly.

    Operands: trip count, condition, carried values. Results: the final carried values, then the stacked ones.

    The body takes the iteration, the condition and the carried values. It gives the next condition, the next carried
    values and the values to stack.
    """

    body: Graph

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)
