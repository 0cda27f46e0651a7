"""Fits a graph of primitives to the MNN runtime. This back end knows nothing of ONNX."""
