"""The reference executor for ONNX models."""
