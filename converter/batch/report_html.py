"""Renders a batch as one self-contained HTML page: a table of all models, and then the details of each."""

from __future__ import annotations

from onnx2mnn.converter.batch.job import Job, JobOutcome
from onnx2mnn.converter.batch.report import JobResults, choose_exit_status, label_job, summarize
from onnx2mnn.converter.reports.pages import render_page
from onnx2mnn.converter.reports.text import format_figure
from onnx2mnn.converter.verify import report_text
from onnx2mnn.converter.verify.report import Divergence, RunCheck


def render_html(rows: JobResults) -> bytes:
    """Render the page. What did not pass comes first."""
    rows = sorted(rows, key=lambda row: row[1].verdict == "pass")
    return render_page(
        "batch.html",
        f"onnx2mnn batch: {summarize(rows)}",
        summary=summarize(rows),
        verdict={0: "pass", 1: "fail", 3: "unverified"}[choose_exit_status(rows)],
        cells=[_format_cells(*row) for row in rows],
        failures=sum(outcome.verdict != "pass" for _, outcome in rows),
        models=[(label_job(job), outcome, _list_details(job, outcome), _list_checks(outcome)) for job, outcome in rows],
        check_table=report_text.format_check_table,
    )


def _list_checks(outcome: JobOutcome) -> list[RunCheck]:
    checks = [RunCheck(**check) for check in outcome.verification["checks"]] if outcome.verification else []
    return sorted(checks, key=lambda check: check.status == "pass")


def _format_cells(job: Job, outcome: JobOutcome) -> list[str]:
    errors = [float(check.max_abs) for check in _list_checks(outcome) if check.max_abs is not None]
    size, worst = "" if outcome.bytes is None else str(outcome.bytes), format_figure(max(errors, default=None))
    return [label_job(job), outcome.status, size, f"{outcome.seconds:.1f}", worst, str(len(outcome.notes) or "")]


def _list_details(job: Job, outcome: JobOutcome) -> list[tuple[str, str]]:
    facts = [("output", job.target), *(("" if at else "result", line) for at, line in enumerate(outcome.message_lines))]
    facts += [("note", note) for note in outcome.notes]
    if outcome.verification and (fields := outcome.verification["first_divergence"]):
        found = Divergence(**fields)
        facts += [("first divergence", f"{found.node} ({found.operator})"), *report_text.describe_divergence(found)]
    return facts
