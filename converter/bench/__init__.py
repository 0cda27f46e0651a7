"""Implements `onnx2mnn bench`, which times files on the real engines."""
