"""A verification as JUnit XML, with a case for each check."""

from __future__ import annotations

from onnx2mnn.converter.reports.junit import Case, Suite, xml_of
from onnx2mnn.converter.reports.verify_text import divergence_facts, setting
from onnx2mnn.converter.verify.report import Verification


def junit_xml(report: Verification) -> bytes:
    found = report.first_divergence
    facts = [("first divergence", found.node), *divergence_facts(found)] if found else []
    details = [f"{key}: {text}" for key, text in facts]
    cases = [Case(f"{c.run}: {c.name} against {c.against}", c.status, c.problem, details) for c in report.checks]
    if report.obstacle or not cases:
        cases.append(Case("verification", "unverified", report.obstacle, details))
    return xml_of([Suite(report.model, cases, setting(report), [*report.notes, *report.warnings, report.summary])])
