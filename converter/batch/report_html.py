"""A batch as one self-contained HTML page: a table of all models, and then what there is to say about each."""

from __future__ import annotations

from collections.abc import Iterator

from onnx2mnn.converter.batch.job import Job, Outcome
from onnx2mnn.converter.batch.report import Rows, exit_status, label, summary
from onnx2mnn.converter.reports import pages
from onnx2mnn.converter.reports.text import figure
from onnx2mnn.converter.verify import report_text
from onnx2mnn.converter.verify.report import Check, Divergence

_COLUMNS = ("model", "status", "bytes", "seconds", "max abs error", "notes")
_MOST_CHECKS = 50


def as_html(rows: Rows) -> bytes:
    """What did not pass comes first."""
    rows = sorted(rows, key=lambda row: row[1].verdict == "pass")
    verdict = {0: "pass", 1: "fail", 3: "unverified"}[exit_status(rows)]
    parts = [
        f'<h1>onnx2mnn batch: <span class="{verdict}">{pages.escaped(summary(rows))}</span></h1>',
        pages.table("models", _COLUMNS, [(outcome.verdict != "pass", _cells(job, outcome)) for job, outcome in rows]),
        "<h2>Details</h2>",
        *(part for number, row in enumerate(rows) for part in _section(number, *row)),
    ]
    return pages.page(f"onnx2mnn batch: {summary(rows)}", parts).encode()


def _checks(outcome: Outcome) -> list[Check]:
    return [Check(**check) for check in outcome.verification["checks"]] if outcome.verification else []


def _cells(job: Job, outcome: Outcome) -> list[str]:
    errors = [float(check.max_abs) for check in _checks(outcome) if check.max_abs is not None]
    size, worst = "" if outcome.bytes is None else str(outcome.bytes), figure(max(errors, default=None))
    return [label(job), outcome.status, size, f"{outcome.seconds:.1f}", worst, str(len(outcome.notes) or "")]


def _section(number: int, job: Job, outcome: Outcome) -> Iterator[str]:
    lines = outcome.message.split("\n") if outcome.message else []
    facts = [("output", job.target), *(("" if at else "result", line) for at, line in enumerate(lines))]
    facts += [("note", note) for note in outcome.notes]
    if outcome.verification and (fields := outcome.verification["first_divergence"]):
        found = Divergence(**fields)
        facts += [("first divergence", f"{found.node} ({found.operator})"), *report_text.divergence_facts(found)]
    status = f'<span class="{outcome.verdict}">{outcome.status}</span>'
    yield f"<details{' open' * (outcome.verdict != 'pass')}><summary>{pages.escaped(label(job))}: {status}</summary>"
    yield pages.facts(facts)
    if checks := sorted(_checks(outcome), key=lambda check: check.status == "pass"):
        cells = [(c.status == "fail", [c.run, *report_text.check_cells(c), c.problem]) for c in checks[:_MOST_CHECKS]]
        yield pages.table(f"checks{number}", ["run", *report_text.CHECK_COLUMNS, "problem"], cells)
        if len(checks) > _MOST_CHECKS:
            yield f"<p>{len(checks) - _MOST_CHECKS:,} more checks are in the JSON report.</p>"
    yield "</details>"
