"""Turns ONNX nodes into primitives. This front end knows nothing of the target or its faults."""
