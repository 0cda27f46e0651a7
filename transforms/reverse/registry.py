"""Holds the rules from MNN ops to ONNX nodes, and defines what a rule is told about its op."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from onnx2mnn.schema.enums import Layout
from onnx2mnn.schema.net import Op
from onnx2mnn.schema.table import Table
from onnx2mnn.transforms.reverse.graph import damaged, inexpressible

if TYPE_CHECKING:
    from onnx2mnn.transforms.reverse.walker import GraphState, Walker

T = TypeVar("T", bound=Table)
F = TypeVar("F", bound=Callable[..., Any])

_RULES: dict[str, Callable[..., Any]] = {}


def rule(*op_types: str) -> Callable[[F], F]:
    """Make a function the rule of these ops. It takes the builder, the `Call` and the inputs, and gives the outputs."""

    def register(function: F) -> F:
        _RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


@functools.cache
def load_rules() -> dict[str, Callable[..., Any]]:
    """Import every `op_*` module in this package, and return their rules by op type."""
    package = importlib.import_module("onnx2mnn.transforms.reverse")
    for module in pkgutil.iter_modules(package.__path__):
        if module.name.startswith("op_"):
            importlib.import_module(f"{package.__name__}.{module.name}")
    return _RULES


@dataclass
class Call:
    op: Op
    walker: Walker
    scope: GraphState
    layouts: Sequence[Layout]
    """The tags of the inputs. Packing leaves the logical shape alone, so only NHWC changes what an op means."""
    layout: Layout
    """The tag of the outputs, which a rule may change."""

    @property
    def output_count(self) -> int:
        return len(self.op.outputs or ())

    def table(self, kind: type[T]) -> T:
        if not isinstance(self.op.main, kind):
            raise damaged(f"it has no {kind.__name__} table")
        return self.op.main

    def optional_table(self, kind: type[T]) -> T:
        return self.op.main if isinstance(self.op.main, kind) else kind()

    def require_channels_first(self) -> None:
        if self.layouts[0] == Layout.NHWC:
            raise inexpressible("its input has the channels last, as in files from TensorFlow")
