"""Implements `onnx2mnn inspect`, which shows what a file holds, and a program that runs it."""
