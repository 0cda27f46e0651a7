"""`onnx2mnn bench`: timing files on the real engines."""
