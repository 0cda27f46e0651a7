"""Runs a .mnn file in NumPy as the MNN 3.6.1 CPU runtime would, quirks included."""

from onnx2mnn.runtime_ref.mnn.executor import ExecutedOp, InputInfo, MnnExecutor
from onnx2mnn.runtime_ref.mnn.faults import RuntimeFault

__all__ = ["ExecutedOp", "InputInfo", "MnnExecutor", "RuntimeFault"]
