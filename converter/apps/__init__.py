"""Runs an app that was written for ONNX Runtime on MNN: the session, and the commands `record` and `run`."""
