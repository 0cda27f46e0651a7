"""Names ONNX nodes for messages, reports and converted files, and names the weights file."""

from __future__ import annotations

import itertools
from collections.abc import Container
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

    from onnx import NodeProto

RESHAPED = "~="
"""Goes before the name of a value that survives only in another shape, such as a 1-D signal between convolutions."""


def node_label(node: NodeProto) -> str:
    """Return the node's name, or for an unnamed node its operator and first output."""
    return node.name or f"{node.op_type}({next((name for name in node.output if name), '')})"


def operator_label(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type


def weights_of(model: Path) -> Path:
    """Return the path at which the runtime looks for the external weights of `model`."""
    return model.parent / f"{model.name}.weight"


ALARM = "~alarm"
"""Starts the name of a tensor that is 0 unless an input has a wrong shape or is not finite. It marks the outputs."""

CHECKED = "~checked"
"""The name of the result of a file's first check. That of its .weight file is put in front of it."""
SEED = "seed"


def seed_name(ports: Container[str]) -> str:
    """Return the name by which an app feeds a seed to a model that has these inputs and outputs."""
    return next(name for count in itertools.count() if (name := SEED + "_" * count) not in ports)
