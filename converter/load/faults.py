"""Lets the loader's parts report a fault, without each having to know the model's name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnx import NodeProto

from onnx2mnn import limits
from onnx2mnn.errors import BadFileError, printable

EXPORT_AGAIN = "export the model again, or fix the tool that last edited it"
FETCH_AGAIN = "download or copy it again"


class ReadFault(Exception):
    """Says why a file cannot be read, and what to do about it.

    `blame_file` turns it into the error that callers see.
    """

    def __init__(self, cause: str, remedy: str = EXPORT_AGAIN) -> None:
        super().__init__(f"{cause}; {remedy}")


@contextmanager
def blame_file(model: str) -> Iterator[None]:
    try:
        yield
    except ReadFault as fault:
        raise make_read_error(model, fault) from None


def make_read_error(model: str, fault: object) -> BadFileError:
    return BadFileError(printable(f"cannot read {model}: {fault}"))


def too_deep() -> ReadFault:
    return ReadFault(f"its subgraphs or functions are nested more than {limits.MAX_NESTING} deep", "flatten the model")


def too_large(what: str) -> ReadFault:
    return ReadFault(f"it has more than {what}, which is the limit", "split the model into parts")


def quote(name: str) -> str:
    return f"'{name}'" if len(name) <= 200 else f"'{name[:200]}...'"


def describe_node(node: NodeProto) -> str:
    """Name a node as messages do. An unnamed one is called by its operator and first output."""
    return f"{node.op_type[:200]} node {quote(node.name or next(iter(node.output), ''))}"
