"""Renders a batch's results as JSON, JUnit XML, Markdown and lines of a log."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from onnx2mnn.converter.batch.job import Job, JobOutcome
from onnx2mnn.converter.reports.json_report import format_json, make_report
from onnx2mnn.converter.reports.junit import Suite, TestResult, render_xml
from onnx2mnn.converter.verify.report import Divergence, RunCheck
from onnx2mnn.converter.verify.report_text import format_check, format_fault
from onnx2mnn.errors import printable

FORMAT_VERSION = 1

JobResults: TypeAlias = Sequence[tuple[Job, JobOutcome]]

_MARKUP = str.maketrans({character: f"\\x{ord(character):02x}" for character in "`|<"})
_LONGEST_CELL, _MOST_CHECKS = 600, 8


def choose_exit_status(rows: JobResults) -> int:
    verdicts = {outcome.verdict for _, outcome in rows}
    return 1 if "fail" in verdicts else 3 if "unverified" in verdicts else 0


def summarize(rows: JobResults) -> str:
    counts = Counter(outcome.status for _, outcome in rows)
    passed = sum(outcome.verdict == "pass" for _, outcome in rows)
    parts = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    return f"{passed} of {len(rows)} models passed" + (f": {parts}" if parts else "")


def label_job(job: Job) -> str:
    """Return the model's name, and its output if that does not follow from the name: one model may have several."""
    return job.name if job.target.rpartition(".")[0] == job.name.rpartition(".")[0] else f"{job.name} -> {job.target}"


def render_json(rows: JobResults) -> bytes:
    models = [_describe_job(*row) for row in rows]
    fields = {"ok": choose_exit_status(rows) == 0, "summary": summarize(rows), "models": models}
    return format_json(make_report(FORMAT_VERSION, fields)).encode()


def _describe_job(job: Job, outcome: JobOutcome) -> dict[str, Any]:
    fields = {"model": job.name, "output": job.target, "ok": outcome.verdict == "pass", **outcome._asdict()}
    return fields | {"seconds": round(outcome.seconds, 3)}


def render_junit(rows: JobResults) -> bytes:
    cases = []
    for job, outcome in rows:
        message = f"{outcome.status}: {_join_message(outcome)}"
        cases.append(TestResult(label_job(job), outcome.verdict, message, _list_details(outcome), outcome.seconds))
    notes = [f"{label_job(job)}: {note}" for job, outcome in rows for note in outcome.notes]
    return render_xml([Suite("onnx2mnn batch", cases, output=[*notes, summarize(rows)])])


def _list_details(outcome: JobOutcome) -> list[str]:
    """Return the message and, if a verification failed, the faulty node and the first differing outputs' figures."""
    if outcome.status != "differs" or not (report := outcome.verification):
        return outcome.message_lines
    found = report["first_divergence"] and Divergence(**report["first_divergence"])
    failed = [RunCheck(**check) for check in report["checks"] if check["status"] == "fail"]
    return [*outcome.message_lines, *format_fault(found), *map(format_check, failed[:_MOST_CHECKS])]


def render_markdown(rows: JobResults) -> bytes:
    """Render a summary in which what did not pass comes first, and the rest is folded away."""
    failed, passed = ([row for row in rows if (row[1].verdict == "pass") == wanted] for wanted in (False, True))
    lines = [f"### onnx2mnn: {summarize(rows)}", "", *_format_table(failed)]
    if passed:
        lines += [f"<details><summary>{len(passed)} passed</summary>", "", *_format_table(passed), "</details>", ""]
    return "\n".join(lines).encode()


def _format_table(rows: JobResults) -> list[str]:
    lines = ["| Model | Status | Bytes | Seconds | Details |", "| --- | --- | ---: | ---: | --- |"]
    for job, outcome in rows:
        size = "" if outcome.bytes is None else f"{outcome.bytes:,}"
        details = "; ".join(filter(None, [_join_message(outcome), *outcome.notes]))
        name, details = _format_code_span(label_job(job)), _format_code_span(details)
        lines.append(f"| {name} | {outcome.status} | {size} | {outcome.seconds:.1f} | {details} |")
    return [*lines, ""] if rows else []


def _format_code_span(text: str) -> str:
    """Put text in a Markdown code span, where no link, mention or tag is live.

    What could end the span or the cell is spelled out.
    """
    short = text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "..."
    return f"`{printable(short).translate(_MARKUP)}`" if text else ""


def format_log_lines(job: Job, outcome: JobOutcome) -> list[str]:
    """Return the lines that a log gets for one model.

    Details start with a bar, so that a name from a model never starts a line, where CI looks for commands.
    """
    details = [*outcome.message_lines, *(f"note: {note}" for note in outcome.notes if outcome.status != "up-to-date")]
    head = f"{outcome.status:10} {label_job(job)} ({outcome.seconds:.1f} s)"
    return [printable(line) for line in (head, *(f"    | {detail}" for detail in details))]


def _join_message(outcome: JobOutcome) -> str:
    return "; ".join(line.strip() for line in outcome.message_lines)
