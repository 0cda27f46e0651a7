"""Convert ONNX models to MNN, and verify the result."""
