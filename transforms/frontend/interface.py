"""Defines the stage that decides what the file takes and gives, between lowering and simplifying."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import ValueInfoProto

from onnx2mnn.transforms.ir import Builder, Context, Value


class Interface:
    """Keeps the model's own inputs and outputs. A subclass gives the file others, as the LLM engine needs."""

    is_fed_by_an_app = True
    """False if the runtime makes every input itself, so that the file has no optional inputs and no checks."""

    def bind_inputs(self, b: Builder, declared: Mapping[str, ValueInfoProto]) -> Mapping[str, Value]:
        """Build values in place of some declared inputs. It runs before any node, so that rules can rely on them."""
        return {}

    def rebind(self, context: Context) -> None:
        """Change the lowered graph, and with it `context.inputs` and `context.outputs`."""
