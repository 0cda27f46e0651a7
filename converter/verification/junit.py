"""Verifications as JUnit XML: a suite for each model, and a case for each check."""

from __future__ import annotations

from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from onnx2mnn.converter.verification.report import Verification
from onnx2mnn.converter.verification.text import divergence_facts, setting
from onnx2mnn.errors import printable

_TAGS = {"fail": "failure", "unverified": "error"}  # never "skipped", which CI shows as green


def junit_xml(reports: Iterable[Verification]) -> bytes:
    root = Element("testsuites", name="onnx2mnn")
    root.extend(map(_suite, reports))
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True))


def _suite(report: Verification) -> Element:
    """`printable` also keeps out the control characters that XML cannot hold."""
    suite, found = Element("testsuite", name=printable(report.model)), report.first_divergence
    properties = SubElement(suite, "properties")
    for name, value in setting(report):
        SubElement(properties, "property", name=name, value=printable(value))
    facts = [("first divergence", found.node), *divergence_facts(found)] if found else []
    cases = [(f"{c.run}: {c.name} against {c.against}", c.status, c.problem) for c in report.checks]
    if report.obstacle or not cases:
        cases.append(("verification", "unverified", report.obstacle))
    for name, status, problem in cases:
        case = SubElement(suite, "testcase", classname=printable(report.model), name=printable(name))
        if status != "pass":
            detail = SubElement(case, _TAGS[status], message=printable(problem))
            detail.text = "\n".join(printable(f"{key}: {text}") for key, text in facts)
    statuses = [status for _, status, _ in cases]
    suite.attrib.update(
        tests=str(len(cases)), failures=str(statuses.count("fail")), errors=str(statuses.count("unverified"))
    )
    SubElement(suite, "system-out").text = "\n".join(map(printable, [*report.notes, *report.warnings, report.summary]))
    return suite
