"""Reads the geometry tables of 2-D and 3-D convolutions into one form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from onnx2mnn.schema.params import Conv3DGeometry, ConvGeometry

Geometry: TypeAlias = ConvGeometry | Conv3DGeometry


class KernelWindow(NamedTuple):
    """Describes a kernel along one axis. `before` and `after` are the padding at the two ends of that axis."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """Return the length of the dilated kernel."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def is_point(self) -> bool:
        """Return whether each output comes from the input at its own position alone."""
        return self._replace(dilation=1) == KernelWindow(1)


def read_windows(g: Geometry, kernel: Sequence[int] | None = None) -> list[KernelWindow]:
    """Return a window for each spatial axis. `kernel` replaces the kernel sizes of a 2-D table."""
    columns: list[Sequence[int]]
    if isinstance(g, ConvGeometry):
        pads = g.pads if g.pads is not None else (g.pad_y, g.pad_x) * 2
        columns = [kernel or (g.kernel_y, g.kernel_x), (g.stride_y, g.stride_x), (g.dilate_y, g.dilate_x)]
        columns += [pads[:2], pads[2:4]]
    else:
        pads = g.pads or (0, 0, 0)
        columns = [g.kernels or (), g.strides or (), g.dilations or (1, 1, 1), pads[:3], pads[-3:]]
    return [KernelWindow(*row) for row in zip(*columns, strict=True)]
