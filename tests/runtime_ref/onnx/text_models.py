"""Models written in ONNX's text syntax."""

from onnx import parser

from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from tests.runtime_ref.onnx.differential import assert_same, run_onnxruntime


def parse(text, opset=18):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]> {text}')


def run(text, opset=18, **feeds):
    return list(OnnxExecutor(parse(text, opset)).run(feeds).values())


def assert_agrees(text, opset=18, **feeds):
    assert_same(run(text, opset, **feeds), run_onnxruntime(parse(text, opset), feeds))
