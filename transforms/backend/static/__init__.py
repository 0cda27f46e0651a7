"""Writes MNN's static form of a file, which is all that its smallest build (`MNN_BUILD_MINI`) runs.

That build can neither work out a shape nor turn an op into copies. So a static file states the shape of every tensor,
and holds only ops that have a kernel: every rearrangement is a `Raster` of strided boxes.
"""

from __future__ import annotations

from onnx2mnn import limits
from onnx2mnn.schema import metadata
from onnx2mnn.schema.alarms import without_shape_checks
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.backend.static import copies, kernels  # noqa: F401  (these register the rules)
from onnx2mnn.transforms.backend.static.writer import NotStatic, StaticWriter

_ORDINARY = "this is an ordinary file, which MNN_BUILD_MINI cannot run, because"


def make_static(context: Compilation) -> None:
    """Give the net its static form, if the target needs that. If there is none, note why."""
    try:
        if context.target.is_half:
            raise NotStatic("the repairs for half precision are worked out for that form")
        if context.options.has_weight_file:
            raise NotStatic("that build cannot read a .weight file")
        static = StaticWriter(without_shape_checks(context.net), context.tensors[""]).write_net()
        metadata.amend(static, optional=())  # the runtime crashes if a static file is cut at a tensor
        encoded = Encoded(static)
        if encoded.size > limits.MAX_FILE_BYTES or encoded.table_count > limits.MAX_TABLES:
            raise NotStatic("its static form would be too large for one file")
        context.net = static
    except NotStatic as cause:
        context.note("static", f"{_ORDINARY} {cause}", cause.node)
