"""A NumPy model of the MNN 3.6.1 CPU runtime, quirks included, that runs a .mnn file as read from disk."""

from onnx2mnn.runtime_ref.mnn.executor import InputInfo, MnnExecutor, Step
from onnx2mnn.runtime_ref.mnn.faults import RuntimeFault

__all__ = ["InputInfo", "MnnExecutor", "RuntimeFault", "Step"]
