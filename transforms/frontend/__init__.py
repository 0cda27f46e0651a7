"""The front end, which turns ONNX nodes into primitives. It knows nothing of the target or its faults."""
