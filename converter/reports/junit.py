"""Writes JUnit XML. All text goes through `printable`, which also keeps out the characters that XML cannot hold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from onnx2mnn.errors import printable

_TAGS = {"fail": "failure", "unverified": "error"}  # never "skipped", which CI shows as green


class TestResult(NamedTuple):
    name: str
    status: Literal["pass", "fail", "unverified"]
    message: str = ""
    details: Sequence[str] = ()
    seconds: float | None = None


class Suite(NamedTuple):
    name: str
    cases: Sequence[TestResult]
    properties: Sequence[tuple[str, str]] = ()
    output: Sequence[str] = ()


def render_xml(suites: Sequence[Suite]) -> bytes:
    cases = [case for suite in suites for case in suite.cases]
    root = Element("testsuites", name="onnx2mnn", attrib=_count_cases(cases))
    root.extend(map(_make_element, suites))
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True))


def _make_element(suite: Suite) -> Element:
    element = Element("testsuite", name=printable(suite.name), attrib=_count_cases(suite.cases))
    if suite.properties:
        properties = SubElement(element, "properties")
        for name, value in suite.properties:
            SubElement(properties, "property", name=name, value=printable(value))
    for case in suite.cases:
        child = SubElement(element, "testcase", classname=printable(suite.name), name=printable(case.name))
        if case.seconds is not None:
            child.set("time", f"{case.seconds:.3f}")
        if case.status != "pass":
            SubElement(child, _TAGS[case.status], message=printable(case.message)).text = _join_lines(case.details)
    SubElement(element, "system-out").text = _join_lines(suite.output)
    return element


def _count_cases(cases: Sequence[TestResult]) -> dict[str, str]:
    statuses: list[str] = [case.status for case in cases]
    return {"tests": str(len(cases)), **{f"{tag}s": str(statuses.count(status)) for status, tag in _TAGS.items()}}


def _join_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))
