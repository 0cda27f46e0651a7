"""Formats a verification as lines of text for the terminal, and as JUnit XML, which quotes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import click

from onnx2mnn.converter.reports.junit import Suite, TestResult, render_xml
from onnx2mnn.converter.reports.text import format_figure, format_names, format_shape, format_table
from onnx2mnn.converter.verify.report import ALL_RUNS, Divergence, RunCheck, Verification
from onnx2mnn.errors import printable

_ENGINES = {"reference": "bundled executor", "onnxruntime": "ONNX Runtime", "mnn": "MNN"}
_COLOURS = {"pass": "green", "fail": "red", "unverified": "yellow"}
_AGAINST = {"onnx": "ONNX", "draws": "distribution", "run": ""}
"""How a table shows a check's `against`, where that differs from the word itself."""
_MOST_ROWS, _MOST_LOSSES, _MOST_RUNS = 8, 5, 20

FIRST = "first divergence"
CHECK_COLUMNS = ("output", "against", "shape", "max abs", "max rel", "cosine", "verdict")
NODE_COLUMNS = ("#", "node", "operator", "shape", "error", "own error", "verdict")


def describe_setup(report: Verification) -> list[tuple[str, str]]:
    """Return rows that say which engines ran, on which CPU, and what counted as agreement."""
    sides = [f"{side.upper()} on {_ENGINES[e.name]} {e.version}" for side, e in report.engines.items()]
    t = report.tolerance
    floor = f"{t.share:g} of the largest value" if t.atol is None else f"{t.atol:g}"
    limit = f"rtol {t.rtol:g}, atol {floor}" if t.rel_l2 is None else f"relative L2 error {t.rel_l2:g}"
    prepared = [("preparation", line) for line in report.preparation]
    return [("engines", ", ".join(sides) or "none ran"), ("cpu", report.cpu), ("tolerance", limit), *prepared]


def format_check_cells(check: RunCheck) -> list[str]:
    cosine = "" if check.cosine is None else f"{float(check.cosine):.6f}"
    figures = [format_shape(check.shape), format_figure(check.max_abs), format_figure(check.max_rel), cosine]
    verdict = "FAIL" if check.status == "fail" else "warning" if check.excuse else check.status
    return [check.name, _AGAINST.get(check.against, check.against), *figures, verdict]


def format_check_table(checks: Sequence[RunCheck]) -> tuple[list[str], list[list[str]], set[int]]:
    """Return the columns and the rows of a page's table of checks, and the numbers of the rows that fail."""
    rows = [[check.run, *format_check_cells(check), check.problem] for check in checks]
    return ["run", *CHECK_COLUMNS, "problem"], rows, {at for at, check in enumerate(checks) if check.status == "fail"}


def format_node_cells(report: Verification) -> list[list[str]]:
    first = report.first_divergence.value if report.first_divergence else None
    cells = []
    for row in report.nodes:
        figures = format_shape(row.shape), format_figure(row.error), format_figure(row.own_error)
        verdict = FIRST if row.value == first else "differs" if row.problem else ""
        cells.append([str(row.position), row.node, row.operator, *figures, verdict])
    return cells


def describe_divergence(found: Divergence) -> list[tuple[str, str]]:
    errors = f"{format_figure(found.error_before)} before, {format_figure(found.error_after)} after"
    facts = {
        "cause": found.explanation,
        "attributes": ", ".join(f"{name}={value}" for name, value in found.attributes.items()),
        "span": f"{len(found.span)} nodes: {format_names(found.span)}" if len(found.span) > 1 else "",
        "value": f"{found.value}, in {found.run}",
        "MNN ops": format_names(found.mnn_ops),
        "error": f"{errors}, {format_figure(found.own_error)} of its own",
    }
    return [(name, text) for name, text in facts.items() if text and (found.value or name == "cause")]


def describe_metrics(report: Verification) -> list[tuple[str, str]]:
    """Return each output's metrics on one line."""
    figures: dict[str, list[str]] = {}
    for metric in report.metrics:
        limit = "" if metric.limit is None else f" (limit {metric.limit:g})"
        digits = 6 if metric.name == "cosine" else 3
        figures.setdefault(metric.output, []).append(f"{metric.name} {metric.value:.{digits}g}{limit}")
    return [(output, ", ".join(texts)) for output, texts in figures.items()]


def describe_losses(report: Verification) -> list[tuple[str, str]]:
    overflows = list(dict.fromkeys(f"{loss.node} ({loss.op})" for loss in report.losses if loss.overflowed))
    worst = sorted((loss for loss in report.losses if loss.error), key=lambda loss: -loss.error)[:_MOST_LOSSES]
    facts = [("overflows", format_names(overflows))] if overflows else []
    return facts + [(f"loses {format_figure(loss.error)}", f"{loss.node} ({loss.op})") for loss in worst]


def format_lines(report: Verification, all_nodes: bool = False) -> Iterator[str]:
    """Yield the report's lines, in colour, which `click.echo` drops when it does not write to a terminal."""
    yield f"{report.model} against {report.converted}"
    yield from format_table(describe_setup(report))
    yield from _format_runs(report)
    if facts := describe_metrics(report):
        yield "over all runs:"
        yield from format_table(facts)
    yield from _format_checks([check for check in report.checks if check.run == ALL_RUNS])
    if all_nodes and report.nodes:
        yield "values that both models have:"
        yield from format_table([NODE_COLUMNS, *format_node_cells(report)])
    if report.losses:
        yield "in half precision:"
        yield from format_table(describe_losses(report))
    if found := report.first_divergence:
        yield click.style(printable(f"first divergence: {found.node} ({found.operator})"), bold=True)
        reproducer = [("reproducer", report.reproducer)] if report.reproducer else []
        yield from format_table(describe_divergence(found) + reproducer)
    if report.unexercised:
        yield "never exercised:"
        yield from format_table([[part] for part in report.unexercised[:_MOST_ROWS]])
        if more := len(report.unexercised[_MOST_ROWS:]):
            yield f"  and {more} more"
    yield from (printable(f"note: {note}") for note in report.notes)
    yield from (click.style("warning: ", "yellow") + printable(warning) for warning in report.warnings)
    if report.obstacle and report.status == "fail":
        yield printable(f"could not finish: {report.obstacle}")
    yield click.style(report.summary, _COLOURS[report.status], bold=True)


def _format_runs(report: Verification) -> Iterator[str]:
    """Yield the first runs, and of the others the first that have a problem."""
    troubled = {check.run for check in report.checks if check.problem or check.status != "pass"}
    failed = {check.run for check in report.checks if check.status == "fail"}
    later = [run for run in report.runs[_MOST_RUNS:] if run.name in troubled]
    later.sort(key=lambda run: run.name not in failed)
    for run in report.runs[:_MOST_RUNS] + later[:_MOST_RUNS]:
        yield printable(f"{run.name}: {format_names([f'{n} {format_shape(s)}' for n, s in run.input_shapes.items()])}")
        yield from _format_checks([check for check in report.checks if check.run == run.name])
    if more := len(later[_MOST_RUNS:]):
        yield f"and {more:,} more with a problem, which --json lists"
    if more := len(report.runs[_MOST_RUNS:]) - len(later):
        yield f"and {more:,} more that pass"


def _format_checks(checks: Sequence[RunCheck]) -> Iterator[str]:
    """Yield every check that did not pass, and the first few that did."""
    shown = [check for position, check in enumerate(checks) if position < _MOST_ROWS or check.problem]
    if not shown:
        return
    head, *rows = format_table([CHECK_COLUMNS, *map(format_check_cells, shown)])
    yield click.style(head, dim=True)
    for row, check in zip(rows, shown):
        figures, _, verdict = row.rpartition(" ")
        yield f"{figures} {click.style(verdict, _COLOURS['unverified' if verdict == 'warning' else check.status])}"
        if check.problem:
            yield printable(f"    {check.problem}")
    if len(shown) < len(checks):
        yield f"  and {len(checks) - len(shown)} more that pass"


def format_fault(found: Divergence | None) -> list[str]:
    """Return the faulty node and its figures, for a CI page."""
    facts = [(FIRST, f"{found.node} ({found.operator})"), *describe_divergence(found)] if found else []
    return [f"{key}: {text}" for key, text in facts]


def format_check(check: RunCheck) -> str:
    figures = zip(CHECK_COLUMNS[2:-1], format_check_cells(check)[2:-1])
    return f"{check.run}: {check.name}: " + ", ".join(f"{name} {cell}" for name, cell in figures if cell)


def render_junit(report: Verification) -> bytes:
    found, fault = report.first_divergence, format_fault(report.first_divergence)
    where = f"; {FIRST} at {found.node} ({found.operator})" if found else ""
    cases = [
        TestResult(f"{c.run}: {c.name} against {c.against}", c.status, c.problem + where, [*fault, format_check(c)])
        for c in report.checks
    ]
    if report.obstacle or not cases:
        cases.append(TestResult("verification", "unverified", report.obstacle, fault))
    metrics = [f"{output}: {text}" for output, text in describe_metrics(report)]
    unexercised = [f"never exercised: {part}" for part in report.unexercised]
    output = [*metrics, *unexercised, *report.notes, *report.warnings, report.summary]
    return render_xml([Suite(report.model, cases, describe_setup(report), output)])
