"""Names from a model stay text in every report."""

import json
from pathlib import Path
from xml.etree import ElementTree

from onnx2mnn.converter.batch import report as reports
from onnx2mnn.converter.batch.job import Job, JobOutcome
from onnx2mnn.converter.batch.report_html import render_html
from onnx2mnn.transforms.options import Options

NAME = "<script>`|[a](b)\x1b[2J\0\udcff\r\n::error::&.onnx"
JOB = Job(NAME, Path(), Path(), "a.mnn", Options(), (), None, 1)
ROWS = [(JOB, JobOutcome("refused", NAME, notes=(NAME,))), (JOB, JobOutcome("converted", notes=(NAME,), bytes=1))]


def test_junit_and_json():
    case, _ = ElementTree.fromstring(reports.render_junit(ROWS)).iter("testcase")
    assert case.get("name").startswith("<script>`|[a](b)\\x1b") and [child.tag for child in case] == ["failure"]
    assert json.loads(reports.render_json(ROWS))["models"][0]["model"] == NAME


def test_markdown():
    rows = [line for line in reports.render_markdown(ROWS).decode().split("\n") if "script" in line]
    assert len(rows) == 2
    for row in rows:
        outside_code = "".join(row.split("`")[::2])
        assert row.isprintable() and row.count("|") == 6 and "script" not in outside_code and "<" not in row


def test_the_log():
    for line in reports.format_log_lines(*ROWS[0]):
        assert line.isprintable() and not line.lstrip().startswith("::")


def test_html():
    page = render_html(ROWS).decode()
    assert page.count("<script>") == 1 and page.count("&lt;script&gt;`|[a](b)\\x1b") == 7
