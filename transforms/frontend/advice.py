"""Says what to do about an operator that has no rule.

A vendor's plug-in can nearly always be left out of the export.
"""

from __future__ import annotations

from onnx import NodeProto

_PROVIDER = "add one with --provider FILE.py; help(onnx2mnn.provider) in Python shows how"

_ATEN = (
    "it is a PyTorch operator that the exporter could not translate: export with dynamo=True or a newer opset, and "
    "without operator_export_type=ONNX_ATEN or ONNX_ATEN_FALLBACK"
)
_TENSORRT = (
    "it is a TensorRT plug-in: export for ONNX Runtime or without the TensorRT or end-to-end option, so that standard "
    "operators such as NonMaxSuppression take its place, or stop before it with --outputs"
)
_OPENMMLAB = (
    "it is a plug-in of mmdeploy or mmcv: export with a deploy config for ONNX Runtime and without mmcv's custom "
    "operators, or stop before it with --outputs"
)
_COMPILED = "it holds a model that was compiled for one device: convert the model that it was compiled from"
_OPTIMISED = (
    "ONNX Runtime's tools write it: convert the model as it was before they optimised it, or optimise it at the basic "
    "level only"
)
_EXTENSIONS = (
    "it is a step of onnxruntime-extensions: do that step in your app and export the model without it, or stop before "
    "it with --outputs"
)
_PYTHON = (
    "it calls Python code: give the torch.autograd.Function a symbolic method, or write it with plain PyTorch "
    "operators, and export again"
)
_CAFFE2 = "it is a Caffe2 operator: export the model for ONNX Runtime, without the Caffe2 options"

_BY_OPERATOR = {"ATen": _ATEN, "PythonOp": _PYTHON, "EPContext": _COMPILED, "GRUUnit": _CAFFE2}
_BY_DOMAIN = {
    **dict.fromkeys(("org.pytorch.aten", "aten", "prim"), _ATEN),
    **dict.fromkeys(("trt", "trt.plugins", "tensorrt"), _TENSORRT),
    **dict.fromkeys(("mmdeploy", "mmcv"), _OPENMMLAB),
    **dict.fromkeys(("com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc"), _OPTIMISED),
    **dict.fromkeys(("ai.onnx.contrib", "com.microsoft.extensions"), _EXTENSIONS),
    "org.pytorch._caffe2": _CAFFE2,
    "org.openvinotoolkit": "it is an OpenVINO operator: export the model for ONNX Runtime",
    "ai.onnx.converters.tensorflow": "tf2onnx left it untranslated: export at a newer opset, without --custom-ops",
}


def suggest_remedy(node: NodeProto) -> str:
    """Return the remedy for a node that no rule claims."""
    is_plug_in = node.op_type.endswith("_TRT") or any(item.name == "plugin_version" for item in node.attribute)
    advice = _TENSORRT if is_plug_in else _BY_OPERATOR.get(node.op_type) or _BY_DOMAIN.get(node.domain.lower())
    return f"{advice}. Or else {_PROVIDER}" if advice else _PROVIDER
