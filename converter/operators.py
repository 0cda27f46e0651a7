"""Lists the operators that a registry converts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from onnx2mnn.schema.naming import operator_label
from onnx2mnn.transforms.frontend.registry import Registry


class OperatorRow(NamedTuple):
    domain: str
    op_type: str
    first_opset: int
    last_opset: int
    limits: str
    source: str

    @property
    def label(self) -> str:
        return operator_label(self.domain, self.op_type)

    @property
    def opsets(self) -> str:
        return f"{self.first_opset}-{self.last_opset}" if self.last_opset > self.first_opset else str(self.first_opset)


def list_operators(registry: Registry) -> list[OperatorRow]:
    """Return a row for each run of opsets over which an operator has the same limits."""
    rows: list[OperatorRow] = []
    for rule in sorted(registry.rules, key=lambda rule: (rule.domain, rule.op_type, rule.opsets[0])):
        row = OperatorRow(rule.domain, rule.op_type, rule.opsets[0], rule.opsets[-1], rule.limits, rule.source)
        if rows and rows[-1] == row._replace(first_opset=rows[-1].first_opset, last_opset=row.first_opset - 1):
            row = row._replace(first_opset=rows.pop().first_opset)
        rows.append(row)
    return rows


def format_markdown(rows: Iterable[OperatorRow]) -> str:
    lines = [f"| {row.label} | {row.opsets} | {row.limits} |".replace("|  |", "| |") for row in rows]
    return "\n".join(["| Operator | Opsets | Limits |", "| --- | --- | --- |", *lines])
