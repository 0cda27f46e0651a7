"""Holds the built-in rules, from ONNX operators to primitives."""
