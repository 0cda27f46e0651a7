"""Converts MNN ops back to ONNX nodes."""
