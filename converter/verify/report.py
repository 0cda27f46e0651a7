"""Holds what a verification found."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from onnx2mnn.converter.accuracy.compare import Tolerance
from onnx2mnn.converter.accuracy.metrics import Metric
from onnx2mnn.converter.reports.json_report import make_report
from onnx2mnn.converter.runners.models import HalfLoss
from onnx2mnn.converter.runners.protocol import Engine
from onnx2mnn.converter.verify.policy import Findings, Status, decide_verdict
from onnx2mnn.errors import printable

FORMAT_VERSION = 1
ALL_RUNS = "all runs"

DivergenceKind = Literal["node", "span", "near-tie", "drift", "overflow", "crash", "elusive", "weights"]
Excuse = Literal["near-tie", "winograd", "chaos", "lossy", "spread", "stored"]


class RunCheck(NamedTuple):
    """Holds the verdict on an output (against "onnx", "stored" or a "limit"), "draws", "weights" or an MNN "run"."""

    run: str
    name: str
    against: Literal["onnx", "stored", "draws", "weights", "run", "limit"]
    status: Status
    problem: str = ""
    shape: tuple[int, ...] | None = None
    max_abs: float | None = None
    max_rel: float | None = None
    cosine: float | None = None
    rel_l2: float | None = None
    excuse: Excuse | None = None
    """The kind of rounding that was proved to cause `problem`."""


class Run(NamedTuple):
    name: str
    input_shapes: dict[str, tuple[int, ...]]


class NodeError(NamedTuple):
    """Holds the errors of a value that both models have. Errors are relative, as `Comparison.error` defines."""

    position: int
    node: str
    operator: str
    value: str
    shape: tuple[int, ...]
    error: float
    """Against the ONNX model run from its inputs: all that has built up so far."""
    own_error: float
    """Against this node run on the MNN side's operands: what the node itself adds."""
    problem: str


class Divergence(NamedTuple):
    """Says where the two models first part.

    `span` has the ONNX nodes between the nearest values that both models have.
    """

    kind: DivergenceKind
    node: str
    operator: str
    attributes: dict[str, Any]
    value: str
    span: tuple[str, ...]
    mnn_ops: tuple[str, ...]
    error_before: float
    error_after: float
    own_error: float
    explanation: str
    run: str


@dataclass
class Verification:
    """Holds the result of `verify`. It is `ok` only if the models ran and every check passed."""

    model: str
    converted: str
    precision: str = "fp32"
    engines: dict[str, Engine] = field(default_factory=dict)
    cpu: str = ""
    tolerance: Tolerance = field(default_factory=Tolerance)
    runs: list[Run] = field(default_factory=list)
    checks: list[RunCheck] = field(default_factory=list)
    obstacle: str = ""
    """Why the verification could not be finished."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    first_divergence: Divergence | None = None
    nodes: list[NodeError] = field(default_factory=list)
    losses: list[HalfLoss] = field(default_factory=list)
    reproducer: str | None = None
    strict: bool = False
    metrics: list[Metric] = field(default_factory=list)
    unexercised: list[str] = field(default_factory=list)
    """The parts of the model that no run put to the test."""
    preparation: list[str] = field(default_factory=list)
    """How the user's images and sounds became inputs, and which files were passed over."""
    lossy_bound: str = ""
    """For a file with rounded weights, whose outputs do not agree: what they were held to."""

    @property
    def status(self) -> Status:
        failed = [check for check in self.checks if check.status == "fail"]
        found = Findings(
            crashed=any(check.against == "run" for check in failed),
            missed=any(check.against != "run" and not check.excuse for check in failed),
            explained=any(check.excuse for check in self.checks),
            incomplete=bool(self.obstacle) or any(check.status == "unverified" for check in self.checks),
            compared=any(check.shape is None or 0 not in check.shape for check in self.checks),
        )
        return decide_verdict(found, self.strict)

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    def __bool__(self) -> bool:
        return self.ok

    @property
    def exit_status(self) -> int:
        return {"pass": 0, "fail": 1, "unverified": 3}[self.status]

    @property
    def summary(self) -> str:
        """The verdict, on one line that is safe to print."""
        if self.ok:
            count = "1 run" if len(self.runs) == 1 else f"{len(self.runs)} runs"
            explained = any(check.excuse for check in self.checks)
            verb = f"are within {self.lossy_bound}" if self.lossy_bound else "agree"
            return f"verified: the outputs {verb} in {count}" + ", except where rounding parts them" * explained
        first = next((check for check in self.checks if check.status == self.status), None)
        cause = ""
        if first:
            cause = first.problem if first.against == "run" else f"{first.name}: {first.problem}"
        if self.status == "unverified":
            return printable(f"could not verify: {self.obstacle or cause}")
        where = f"; first divergence at {self.first_divergence.node}" if self.first_divergence else ""
        return printable(f"failed: {cause}{where}")

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` writes."""
        head = {"status": self.status, "ok": self.ok, "summary": self.summary}
        return make_report(FORMAT_VERSION, head | {f.name: getattr(self, f.name) for f in fields(self)})

    def to_junit(self) -> str:
        """Return what `--junit` writes, as UTF-8."""
        from onnx2mnn.converter.verify.report_text import render_junit

        return render_junit(self).decode()

    def to_html(self) -> str:
        """Return what `--html` writes, as UTF-8. A model that passes has a plot only with `all_nodes`."""
        from onnx2mnn.converter.verify.report_html import render_html

        return render_html(self).decode()
