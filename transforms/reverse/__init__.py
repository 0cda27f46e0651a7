"""From MNN ops back to ONNX nodes."""
