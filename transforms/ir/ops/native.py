"""Defines the primitive for an MNN op that is written as it is."""

from __future__ import annotations

from onnx2mnn.schema.table import Table
from onnx2mnn.transforms.ir.ops.inference import Declared


class Native(Declared):
    """Holds an MNN op that needs no inference, folding or rewriting: a provider's own, or the back end's choice."""

    op_type: str
    main: Table | None = None
