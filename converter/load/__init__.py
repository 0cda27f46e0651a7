"""Reading and validating ONNX files."""
