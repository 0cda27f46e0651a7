"""What a provider imports. A provider is a Python file that adds operators; pass it with `--provider FILE.py`.

    import numpy as np
    from onnx2mnn.provider import operator

    def reference(x, *, gain):
        return np.maximum(x, 0) * gain

    @operator("GainRelu", domain="com.example", inputs={"x": None}, attributes={"gain": 1.0}, reference=reference)
    def gain_relu(b, x, *, gain):
        return b.relu(x) * gain

The decorated function builds the operator from the methods of the `Builder` `b`, and from arithmetic on each `Value`.
`verify` checks the result against `reference`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from onnx2mnn.converter.providers.calls import current_node
from onnx2mnn.converter.providers.schema import operator
from onnx2mnn.transforms.frontend.foreign import extra_op, plugin_op
from onnx2mnn.transforms.frontend.lib import noise
from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.graph import Size, Value
from onnx2mnn.transforms.ir.refusal import Refusal

__all__ = ["Builder", "Value", "extra_op", "operator", "plugin_op", "random_normal", "random_uniform", "refuse"]


def refuse(cause: str, remedy: str) -> NoReturn:
    """Refuse the node being converted. It is reported with the model's other problems."""
    raise Refusal("attribute", cause, remedy)


def random_normal(
    b: Builder, sizes: Sequence[Size], mean: float = 0.0, deviation: float = 1.0, *, seed: float | None = None
) -> Value:
    """Float32 noise. The reference kernel gets the same numbers from `draw("normal", shape, mean, deviation)`."""
    return noise.random_normal(b, sizes, mean, deviation, seed, current_node.get())


def random_uniform(
    b: Builder, sizes: Sequence[Size], low: float = 0.0, high: float = 1.0, *, seed: float | None = None
) -> Value:
    """Float32 noise. The reference kernel gets the same numbers from `draw("uniform", shape, low, high)`."""
    return noise.random_uniform(b, sizes, low, high, seed, current_node.get())
