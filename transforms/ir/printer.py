"""The IR as text, one op a line."""

from __future__ import annotations

from collections.abc import Iterator

from onnx2mnn.errors import printable
from onnx2mnn.transforms.ir.dims import Dim
from onnx2mnn.transforms.ir.graph import Graph, Value


def format_graph(graph: Graph) -> str:
    return "".join(f"{line}\n" for line in _Printer().lines(graph))


class _Printer:
    """Computed values and unknown sizes are numbered in the order in which they appear."""

    def __init__(self) -> None:
        self._values: dict[Value, str] = {}
        self._sizes: dict[Dim, str] = {}

    def lines(self, graph: Graph) -> Iterator[str]:
        for value in graph.inputs:
            yield f"input {self._defined(value)}"
        for op in graph.ops:
            results, operands = ", ".join(map(self._defined, op.outputs)), ", ".join(map(self._used, op.inputs))
            name = type(op.prim).__name__ if op.prim.graphs else op.prim
            yield printable(f"{results} = {name}({operands})  # {op.origin.node}")
            for inner in op.prim.graphs:
                yield from (f"    {line}" for line in self.lines(inner))
        yield f"return {', '.join(map(self._used, graph.outputs))}"

    def _defined(self, value: Value) -> str:
        return f"{self._used(value)}: {self._type(value)}"

    def _used(self, value: Value) -> str:
        if value.const:
            return str(value.array().tolist()) if value.const.size <= 4 else f"const {self._type(value)}"
        return self._values.setdefault(value, f"%{len(self._values)}")

    def _type(self, value: Value) -> str:
        sizes = [
            n if isinstance(n, int) else self._sizes.setdefault(n, f"?{len(self._sizes)}") for n in value.shape or ()
        ]
        return f"{value.dtype}[{'...' if value.shape is None else ','.join(map(str, sizes))}]{' packed' * value.packed}"
