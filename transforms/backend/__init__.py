"""The back end, which fits a graph of primitives to the MNN runtime. It knows nothing of ONNX."""
