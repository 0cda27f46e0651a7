"""Describes a window that slides over the spatial axes of an [N, C, ...] tensor, as in a convolution or a pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from onnx2mnn.transforms.ir.builder import Builder
from onnx2mnn.transforms.ir.dtypes import INT32_MAX
from onnx2mnn.transforms.ir.graph import Size, Value
from onnx2mnn.transforms.ir.refusal import require, require_supported

Ints: TypeAlias = Sequence[int] | None

ROW_AXIS = 2
"""The axis of size 1 that makes an image of a 1-D signal. The runtime's kernels are fastest along a row."""


class Window(NamedTuple):
    """Describes the window along one axis, and the padding at each end of it."""

    kernel: Size = 1
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0
    slack: int = 0
    """How far the padded axis may fall short of the window and still give one position."""

    @property
    def reach(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def is_static(self) -> bool:
        return not any(isinstance(field, Value) for field in self)

    def overhang(self, b: Builder, size: Size) -> Size:
        """Return how much of the slack an axis of this size takes."""
        return b.least(b.greatest(self.reach - self.before - self.after - size, 0), self.slack) if self.slack else 0

    def without_slack(self, b: Builder, size: Size) -> Window:
        """Return a window with the same positions, whose overhang is padding."""
        return self._replace(after=b.size(self.after + self.overhang(b, size)), slack=0)

    def positions(self, b: Builder, size: Size) -> Size:
        """Return how many positions the window takes on an axis of this size."""
        count = b.size((size + self.before + self.after + self.overhang(b, size) - self.reach) // self.stride + 1)
        require(isinstance(count, Value) or count >= 0, "the kernel is larger than the padded input")
        return b.greatest(count, 0)

    def taps(self, b: Builder, size: Size) -> Value:
        """Return the index in the padded axis that each element of the window meets, as [kernel, positions]."""
        return b.unsqueeze(b.iota(self.kernel) * self.dilation, 1) + b.iota(self.positions(b, size)) * self.stride

    def unpadded(self) -> Window:
        return self._replace(before=0, after=0)


def read_ints(name: str, values: Ints, count: int, least: int) -> list[int]:
    """Check an attribute that must have `count` entries. Their default, `least`, is also their lower limit."""
    values = list(values or [least] * count)
    require(len(values) == count, f"{name} must have {count} entries")
    require(all(least <= value <= INT32_MAX for value in values), f"{name}={values} is out of range")
    return values


def spatial(b: Builder, x: Value) -> list[Size]:
    """Return the sizes of the spatial axes of `x`."""
    require(x.rank > 2, "the input must have a batch axis, a channel axis and at least one more")
    return b.dims(x)[2:]


def read_windows(kernel: Sequence[Size], auto_pad: str, dilations: Ints, pads: Ints, strides: Ints) -> list[Window]:
    """Check a node's attributes, and return its windows without the padding that `auto_pad` asks for."""
    require_supported("auto_pad", auto_pad, ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"))
    rank = len(kernel)
    margins = read_ints("pads", pads if auto_pad in ("NOTSET", "") else None, 2 * rank, 0)
    steps = read_ints("strides", strides, rank, 1), read_ints("dilations", dilations, rank, 1)
    slides = [Window(*row) for row in zip(kernel, *steps, margins[:rank], margins[rank:])]
    reaches = [slide.reach for slide in slides if slide.is_static]
    require(all(0 < reach <= INT32_MAX for reach in reaches), "the kernel's size is out of range")
    return slides


def place_windows(
    b: Builder, sizes: Sequence[Size], kernel: Sequence[Size], auto_pad: str, dilations: Ints, pads: Ints, strides: Ints
) -> list[Window]:
    """Return a node's windows on axes of these sizes, with the padding that `auto_pad` asks for."""
    require(len(kernel) == len(sizes), "the kernel must have one size for each spatial axis")
    slides = read_windows(kernel, auto_pad, dilations, pads, strides)
    if not auto_pad.startswith("SAME"):
        return slides
    return [
        split_padding(b, slide, b.greatest(slide.reach - 1 - _remainder(size - 1, slide.stride), 0), auto_pad)
        for slide, size in zip(slides, sizes)
    ]


def _remainder(size: Size, stride: int) -> Size:
    return size - size // stride * stride


def split_padding(b: Builder, slide: Window, total: Size, auto_pad: str) -> Window:
    """Return the window with `total` padding split between its ends. A negative total all goes to the far end."""
    before = b.greatest(total // 2 if auto_pad == "SAME_UPPER" else (total + 1) // 2, 0)
    return slide._replace(before=before, after=b.size(total - before))


def padded(b: Builder, x: Value, slides: Sequence[Window], filling: float = 0) -> Value:
    """Add the padding of the windows to the last axes of `x`."""
    margins = [(slide.before, slide.after) for slide in slides]
    return b.pad(x, [*[(0, 0)] * (x.rank - len(slides)), *margins], filling=filling)


def unfold_axis(b: Builder, x: Value, axis: int, slide: Window, filling: float = 0) -> Value:
    """Replace `axis` of `x` by two axes: the window's elements, and its positions."""
    frame = padded(b, x, [slide, *[Window()] * (x.rank - 1 - axis)], filling)
    return b.gather(frame, b.as_count(slide.taps(b, b.dim(x, axis))), axis)


def indices(b: Builder, places: Value) -> Value:
    """Return `places`, assumed to be indices that are not negative."""
    return b.as_count(places)


def index_windows(b: Builder, sizes: Sequence[Size], slides: Sequence[Window]) -> Value:
    """Return the indices in the flattened, padded image that the windows meet, as [window elements, positions]."""
    table = b.const([[0]], "int64")
    for size, slide in zip(sizes, slides):
        outer = b.unsqueeze(table * (size + slide.before + slide.after), 1, 3)
        table = b.flatten(outer + b.unsqueeze(slide.taps(b, size), 0, 2), 2)
    return b.as_count(table)


def unfold(b: Builder, x: Value, slides: Sequence[Window], filling: float = 0) -> Value:
    """Gather every window of `x`, as [N, C, window elements, positions]."""
    return b.gather(b.flatten(padded(b, x, slides, filling), 1, 2), index_windows(b, spatial(b, x), slides), 2)


def count_positions(b: Builder, x: Value, slides: Sequence[Window]) -> list[Size]:
    return [slide.positions(b, size) for slide, size in zip(slides, spatial(b, x))]


def per_channel(b: Builder, vector: Value, like: Value) -> Value:
    """Reshape a vector so that it broadcasts along the channels of `like`."""
    if like.shape is None:
        return b.reshape_to(vector, b.concat([b.vector([-1]), b.slice(b.ones_per_axis(like), 0, 2)], 0))
    return b.along(b.with_rank(vector, 1), 1, like.rank)


def get_pair(slides: Sequence[Window], field: str) -> tuple[int, int]:
    """Return one field of the two static windows of an image's rows and columns."""
    rows, columns = (getattr(slide, field) for slide in slides)
    return rows, columns


def as_plane(slides: Sequence[Window]) -> list[Window]:
    """Return the windows of an image's rows and columns, given those of an image or of a 1-D signal."""
    plane = list(slides)
    if len(plane) == 1:
        plane.insert(ROW_AXIS - 2, Window())
    return plane


def as_image(b: Builder, x: Value) -> Value:
    return b.unsqueeze(x, ROW_AXIS) if x.rank == 3 else x


def from_image(b: Builder, y: Value, rank: int) -> Value:
    return b.squeeze(y, ROW_AXIS) if rank == 3 else y
