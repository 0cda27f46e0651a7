"""This package converts MNN ops back to ONNX nodes."""
