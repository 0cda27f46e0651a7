"""How a rule or a primitive says that it cannot give ONNX's values."""

from __future__ import annotations

from collections.abc import Container
from typing import TypeVar

from onnx2mnn.errors import Reason

T = TypeVar("T")


class Refusal(Exception):
    """The node being converted cannot be. The walker adds the node's name and carries on with the others."""

    def __init__(self, reason: Reason, cause: str, remedy: str) -> None:
        super().__init__(reason, cause, remedy)
        self.reason, self.cause, self.remedy = reason, cause, remedy


FIX_SHAPES = "fix the sizes with --input-shape NAME=D1,D2,..., or export the model with static shapes"


def invalid(cause: str) -> Refusal:
    """The node breaks the ONNX standard."""
    return Refusal("invalid", cause, "the model is not valid ONNX; export it again")


def require(condition: object, cause: str) -> None:
    if not condition:
        raise invalid(cause)


def present(item: T | None, name: str) -> T:
    """An input or attribute that is needed, where the rule's signature cannot say so."""
    if item is None:
        raise invalid(f"{name} is missing")
    return item


def unsupported(name: str, value: object, remedy: str = "export the model with another setting") -> Refusal:
    """An attribute has a value that no rule converts."""
    return Refusal("attribute", f"{name}={value} is not supported", remedy)


def require_supported(name: str, value: object, supported: Container[object]) -> None:
    """Refuse the node unless the attribute `name` has one of the supported values."""
    if value not in supported:
        raise unsupported(name, value)
