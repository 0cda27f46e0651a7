"""Defines the builder that rules and passes write graphs with.

Each module adds one group of methods: `scope` (constants and ops), `arithmetic`, `sizes`, `shaping`, `indexing`,
`algebra` and `control`. Every method gives NumPy's values, whatever the sizes turn out to be.
"""

from __future__ import annotations

from onnx2mnn.transforms.ir.builder.control import ControlMethods


class Builder(ControlMethods):
    """Builds a graph of primitives, inferring types and shapes and folding constants as it goes."""
