"""Holds what a benchmark has measured."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from onnx2mnn.converter.reports.json_report import make_report
from onnx2mnn.converter.runners.protocol import Engine

FORMAT_VERSION = 1


class NodeTime(NamedTuple):
    """Holds the time that one ONNX node takes in a call. `copy_ms` is the part that only moves data."""

    node: str
    ms: float
    copy_ms: float
    ops: list[str]
    """The types of the runtime's ops that ran for it."""


class OpTime(NamedTuple):
    """Holds the time that all ops of one type take in a call."""

    type: str
    ms: float
    calls: int


@dataclass
class Benchmark:
    """Holds the times of one model. Those of the files that it ran beside are in `others`."""

    model: str
    engine: Engine
    cpu: str
    threads: int
    precision: str
    backend: str
    input_shapes: dict[str, list[int]]
    load_ms: float
    first_call_ms: float
    latency_ms: float
    """The median of the calls after the first."""
    p10_ms: float
    p90_ms: float
    calls: int
    ratio: float
    """`latency_ms` over that of the first model."""
    peak_memory_bytes: int
    """The peak resident memory of the process that ran the model."""
    idle_memory_bytes: int
    """The same before it loaded the model."""
    op_types: list[OpTime] = field(default_factory=list)
    nodes: list[NodeTime] = field(default_factory=list)
    """In the order in which they run. It is empty where the engine cannot give them, and a note then says why."""
    notes: list[str] = field(default_factory=list)
    others: list[Benchmark] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints. `docs/speed.md` lists the keys."""
        others = [other._collect_figures() for other in self.others]
        return make_report(FORMAT_VERSION, {**self._collect_figures(), "others": others})

    def to_html(self) -> str:
        from onnx2mnn.converter.bench.report_html import render_html

        return render_html(self).decode()

    def _collect_figures(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name != "others"}
