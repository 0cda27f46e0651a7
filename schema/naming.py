"""How ONNX nodes are named in messages, reports and the ops of a converted file."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import NodeProto


def node_label(node: NodeProto) -> str:
    """The node's name; an unnamed node is called by its operator and first output."""
    return node.name or f"{node.op_type}({next((name for name in node.output if name), '')})"


def operator_label(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type
