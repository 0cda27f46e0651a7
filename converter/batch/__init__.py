"""Implements `onnx2mnn batch`, which converts many models at once."""
