"""Lets a rule or a primitive say that it cannot give ONNX's values."""

from __future__ import annotations

from collections.abc import Container
from typing import TypeVar

from onnx2mnn.errors import Reason

T = TypeVar("T")


class Refusal(Exception):
    """Says that the current node cannot be converted. Lowering adds the node's name and carries on with the others."""

    def __init__(self, reason: Reason, cause: str, remedy: str) -> None:
        super().__init__(reason, cause, remedy)
        self.reason, self.cause, self.remedy = reason, cause, remedy


FIX_SHAPES = "fix the sizes with --input-shape NAME=D1,D2,..., or export the model with static shapes"


def invalid(cause: str) -> Refusal:
    """Return the refusal of a node that breaks the ONNX standard."""
    return Refusal("invalid", cause, "the model is not valid ONNX; export it again")


def require(condition: object, cause: str) -> None:
    """Refuse the node as not valid ONNX, for `cause`, unless the condition holds."""
    if not condition:
        raise invalid(cause)


def present(item: T | None, name: str) -> T:
    """Return an input or attribute, or refuse the node if it is missing.

    It serves where the rule's signature cannot say that the item is needed.
    """
    if item is None:
        raise invalid(f"{name} is missing")
    return item


def unsupported(name: str, value: object, remedy: str = "export the model with another setting") -> Refusal:
    """Return the refusal of an attribute's value that no rule converts."""
    return Refusal("attribute", f"{name}={value} is not supported", remedy)


def require_supported(name: str, value: object, supported: Container[object]) -> None:
    """Refuse the node unless the attribute `name` has one of the supported values."""
    if value not in supported:
        raise unsupported(name, value)
