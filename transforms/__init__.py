"""Converts ONNX nodes to MNN ops, and back."""
