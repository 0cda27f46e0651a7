"""How ONNX nodes are named in messages, reports and converted files, and how a weights file is."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

    from onnx import NodeProto

RESHAPED = "~="
"""Goes before the name of a value that survives only in another shape, such as a 1-D signal between convolutions."""


def node_label(node: NodeProto) -> str:
    """The node's name; an unnamed node is called by its operator and first output."""
    return node.name or f"{node.op_type}({next((name for name in node.output if name), '')})"


def operator_label(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type


def weights_of(model: Path) -> Path:
    """Where the runtime looks for the external weights of `model`."""
    return model.parent / f"{model.name}.weight"
