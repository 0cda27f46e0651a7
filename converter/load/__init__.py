"""Reads an ONNX model, checks it and puts it in normal form, but leaves its weights on disk."""

from onnx2mnn.converter.load.model import LoadedModel, list_model_files, load

__all__ = ["LoadedModel", "list_model_files", "load"]
