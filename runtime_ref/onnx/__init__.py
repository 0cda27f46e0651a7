"""This package is the reference executor for ONNX models."""

from onnx2mnn.runtime_ref.onnx.executor import OnnxExecutor

__all__ = ["OnnxExecutor"]
