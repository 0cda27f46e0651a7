"""A batch as one self-contained HTML page: a table of all models, and then what there is to say about each."""

from __future__ import annotations

from onnx2mnn.converter.batch.job import Job, Outcome
from onnx2mnn.converter.batch.report import Rows, exit_status, label, summary
from onnx2mnn.converter.reports.pages import render_page
from onnx2mnn.converter.reports.text import figure
from onnx2mnn.converter.verify import report_text
from onnx2mnn.converter.verify.report import Check, Divergence


def as_html(rows: Rows) -> bytes:
    """Render the page. What did not pass comes first."""
    rows = sorted(rows, key=lambda row: row[1].verdict == "pass")
    return render_page(
        "batch.html",
        f"onnx2mnn batch: {summary(rows)}",
        summary=summary(rows),
        verdict={0: "pass", 1: "fail", 3: "unverified"}[exit_status(rows)],
        cells=[_cells(*row) for row in rows],
        failures=sum(outcome.verdict != "pass" for _, outcome in rows),
        models=[(label(job), outcome, _details(job, outcome), _checks(outcome)) for job, outcome in rows],
        check_table=report_text.check_table,
    )


def _checks(outcome: Outcome) -> list[Check]:
    checks = [Check(**check) for check in outcome.verification["checks"]] if outcome.verification else []
    return sorted(checks, key=lambda check: check.status == "pass")


def _cells(job: Job, outcome: Outcome) -> list[str]:
    errors = [float(check.max_abs) for check in _checks(outcome) if check.max_abs is not None]
    size, worst = "" if outcome.bytes is None else str(outcome.bytes), figure(max(errors, default=None))
    return [label(job), outcome.status, size, f"{outcome.seconds:.1f}", worst, str(len(outcome.notes) or "")]


def _details(job: Job, outcome: Outcome) -> list[tuple[str, str]]:
    facts = [("output", job.target), *(("" if at else "result", line) for at, line in enumerate(outcome.message_lines))]
    facts += [("note", note) for note in outcome.notes]
    if outcome.verification and (fields := outcome.verification["first_divergence"]):
        found = Divergence(**fields)
        facts += [("first divergence", f"{found.node} ({found.operator})"), *report_text.divergence_facts(found)]
    return facts
