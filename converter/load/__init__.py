"""Reading an ONNX model: checked, in normal form, and with its weights left on disk."""

from onnx2mnn.converter.load.model import LoadedModel, load, model_files

__all__ = ["LoadedModel", "load", "model_files"]
