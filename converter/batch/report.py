"""A batch's results as JSON, JUnit XML, Markdown and lines of a log."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from onnx2mnn.converter.batch.job import Job, Outcome
from onnx2mnn.converter.reports.json_report import json_text, report_of
from onnx2mnn.converter.reports.junit import Suite, TestResult, xml_of
from onnx2mnn.converter.verify.report import Check, Divergence
from onnx2mnn.converter.verify.report_text import check_line, fault_lines
from onnx2mnn.errors import printable

FORMAT_VERSION = 1

Rows: TypeAlias = Sequence[tuple[Job, Outcome]]

_MARKUP = str.maketrans({character: f"\\x{ord(character):02x}" for character in "`|<"})
_LONGEST_CELL, _MOST_CHECKS = 600, 8


def exit_status(rows: Rows) -> int:
    verdicts = {outcome.verdict for _, outcome in rows}
    return 1 if "fail" in verdicts else 3 if "unverified" in verdicts else 0


def summary(rows: Rows) -> str:
    counts = Counter(outcome.status for _, outcome in rows)
    passed = sum(outcome.verdict == "pass" for _, outcome in rows)
    parts = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    return f"{passed} of {len(rows)} models passed" + (f": {parts}" if parts else "")


def label(job: Job) -> str:
    """The model's name, and its output if that does not follow from the name: one model may have several."""
    return job.name if job.target.rpartition(".")[0] == job.name.rpartition(".")[0] else f"{job.name} -> {job.target}"


def as_json(rows: Rows) -> bytes:
    fields = {"ok": exit_status(rows) == 0, "summary": summary(rows), "models": [_fields(*row) for row in rows]}
    return json_text(report_of(FORMAT_VERSION, fields)).encode()


def _fields(job: Job, outcome: Outcome) -> dict[str, Any]:
    fields = {"model": job.name, "output": job.target, "ok": outcome.verdict == "pass", **outcome._asdict()}
    return fields | {"seconds": round(outcome.seconds, 3)}


def as_junit(rows: Rows) -> bytes:
    cases = [
        TestResult(
            label(job), outcome.verdict, f"{outcome.status}: {_one_line(outcome)}", _details(outcome), outcome.seconds
        )
        for job, outcome in rows
    ]
    notes = [f"{label(job)}: {note}" for job, outcome in rows for note in outcome.notes]
    return xml_of([Suite("onnx2mnn batch", cases, output=[*notes, summary(rows)])])


def _details(outcome: Outcome) -> list[str]:
    """The message and, if a verification failed, the faulty node and the figures of the first outputs that differ."""
    if outcome.status != "differs" or not (report := outcome.verification):
        return outcome.message_lines
    found = report["first_divergence"] and Divergence(**report["first_divergence"])
    failed = [Check(**check) for check in report["checks"] if check["status"] == "fail"]
    return [*outcome.message_lines, *fault_lines(found), *map(check_line, failed[:_MOST_CHECKS])]


def as_markdown(rows: Rows) -> bytes:
    """What did not pass comes first, and the rest is folded away."""
    failed, passed = ([row for row in rows if (row[1].verdict == "pass") == wanted] for wanted in (False, True))
    lines = [f"### onnx2mnn: {summary(rows)}", "", *_table(failed)]
    if passed:
        lines += [f"<details><summary>{len(passed)} passed</summary>", "", *_table(passed), "</details>", ""]
    return "\n".join(lines).encode()


def _table(rows: Rows) -> list[str]:
    lines = ["| Model | Status | Bytes | Seconds | Details |", "| --- | --- | ---: | ---: | --- |"]
    for job, outcome in rows:
        size = "" if outcome.bytes is None else f"{outcome.bytes:,}"
        details = "; ".join(filter(None, [_one_line(outcome), *outcome.notes]))
        lines.append(f"| {_code(label(job))} | {outcome.status} | {size} | {outcome.seconds:.1f} | {_code(details)} |")
    return [*lines, ""] if rows else []


def _code(text: str) -> str:
    """In a code span no link, mention or tag is live. What could end the span or the cell is spelled out."""
    short = text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "..."
    return f"`{printable(short).translate(_MARKUP)}`" if text else ""


def log_lines(job: Job, outcome: Outcome) -> list[str]:
    """Details start with a bar, so that a name from a model never starts a line, where CI looks for commands."""
    details = [*outcome.message_lines, *(f"note: {note}" for note in outcome.notes if outcome.status != "up-to-date")]
    head = f"{outcome.status:10} {label(job)} ({outcome.seconds:.1f} s)"
    return [printable(line) for line in (head, *(f"    | {detail}" for detail in details))]


def _one_line(outcome: Outcome) -> str:
    return "; ".join(line.strip() for line in outcome.message_lines)
