"""Prints the IR as text, one op a line."""

from __future__ import annotations

from collections.abc import Iterator

from onnx2mnn.errors import printable
from onnx2mnn.transforms.ir.dims import Dim
from onnx2mnn.transforms.ir.graph import Graph, Value


def format_graph(graph: Graph) -> str:
    return "".join(f"{line}\n" for line in _Printer().format_lines(graph))


class _Printer:
    """Formats ops, and numbers computed values and unknown sizes in the order in which they appear."""

    def __init__(self) -> None:
        self._values: dict[Value, str] = {}
        self._sizes: dict[Dim, str] = {}

    def format_lines(self, graph: Graph) -> Iterator[str]:
        for value in graph.inputs:
            yield f"input {self._format_result(value)}"
        for op in graph.ops:
            results = ", ".join(map(self._format_result, op.outputs))
            operands = ", ".join(map(self._format_operand, op.inputs))
            name = type(op.prim).__name__ if op.prim.graphs else op.prim
            yield printable(f"{results} = {name}({operands})  # {op.origin.node}")
            for inner in op.prim.graphs:
                yield from (f"    {line}" for line in self.format_lines(inner))
        yield f"return {', '.join(map(self._format_operand, graph.outputs))}"

    def _format_result(self, value: Value) -> str:
        return f"{self._format_operand(value)}: {self._format_type(value)}"

    def _format_operand(self, value: Value) -> str:
        if value.const:
            return str(value.array().tolist()) if value.const.size <= 4 else f"const {self._format_type(value)}"
        return self._values.setdefault(value, f"%{len(self._values)}")

    def _format_type(self, value: Value) -> str:
        sizes = [
            n if isinstance(n, int) else self._sizes.setdefault(n, f"?{len(self._sizes)}") for n in value.shape or ()
        ]
        return f"{value.dtype}[{'...' if value.shape is None else ','.join(map(str, sizes))}]{' packed' * value.packed}"
