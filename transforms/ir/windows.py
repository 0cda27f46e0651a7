"""The geometry of a window that slides over the spatial axes of an [N, C, ...] tensor."""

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
    """The window along one axis, and the padding at each end of it."""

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
        """How much of the slack an axis of this size takes."""
        return b.least(b.greatest(self.reach - self.before - self.after - size, 0), self.slack) if self.slack else 0

    def without_slack(self, b: Builder, size: Size) -> Window:
        """A window with the same positions, whose overhang is padding."""
        return self._replace(after=b.size(self.after + self.overhang(b, size)), slack=0)

    def positions(self, b: Builder, size: Size) -> Size:
        count = b.size((size + self.before + self.after + self.overhang(b, size) - self.reach) // self.stride + 1)
        require(isinstance(count, Value) or count >= 0, "the kernel is larger than the padded input")
        return b.greatest(count, 0)

    def taps(self, b: Builder, size: Size) -> Value:
        """[kernel, positions]: the index in the padded axis that each element of the window meets."""
        return b.unsqueeze(b.iota(self.kernel) * self.dilation, 1) + b.iota(self.positions(b, size)) * self.stride

    def unpadded(self) -> Window:
        return self._replace(before=0, after=0)


def listed(name: str, values: Ints, count: int, least: int) -> list[int]:
    """An attribute with `count` entries, whose default is also its lower limit."""
    values = list(values or [least] * count)
    require(len(values) == count, f"{name} must have {count} entries")
    require(all(least <= value <= INT32_MAX for value in values), f"{name}={values} is out of range")
    return values


def spatial(b: Builder, x: Value) -> list[Size]:
    require(x.rank > 2, "the input must have a batch axis, a channel axis and at least one more")
    return b.dims(x)[2:]


def explicit_windows(kernel: Sequence[Size], auto_pad: str, dilations: Ints, pads: Ints, strides: Ints) -> list[Window]:
    """The attributes, checked. The padding that `auto_pad` asks for is left out."""
    require_supported("auto_pad", auto_pad, ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"))
    rank = len(kernel)
    margins = listed("pads", pads if auto_pad in ("NOTSET", "") else None, 2 * rank, 0)
    steps = listed("strides", strides, rank, 1), listed("dilations", dilations, rank, 1)
    slides = [Window(*row) for row in zip(kernel, *steps, margins[:rank], margins[rank:])]
    reaches = [slide.reach for slide in slides if slide.is_static]
    require(all(0 < reach <= INT32_MAX for reach in reaches), "the kernel's size is out of range")
    return slides


def windows_over(
    b: Builder, sizes: Sequence[Size], kernel: Sequence[Size], auto_pad: str, dilations: Ints, pads: Ints, strides: Ints
) -> list[Window]:
    require(len(kernel) == len(sizes), "the kernel must have one size for each spatial axis")
    slides = explicit_windows(kernel, auto_pad, dilations, pads, strides)
    if not auto_pad.startswith("SAME"):
        return slides
    return [
        share(b, slide, b.greatest(slide.reach - 1 - _remainder(size - 1, slide.stride), 0), auto_pad)
        for slide, size in zip(slides, sizes)
    ]


def _remainder(size: Size, stride: int) -> Size:
    return size - size // stride * stride


def share(b: Builder, slide: Window, total: Size, auto_pad: str) -> Window:
    """`slide`, with `total` padding split between its ends. A negative total all goes to the far end."""
    before = b.greatest(total // 2 if auto_pad == "SAME_UPPER" else (total + 1) // 2, 0)
    return slide._replace(before=before, after=b.size(total - before))


def padded(b: Builder, x: Value, slides: Sequence[Window], filling: float = 0) -> Value:
    """`x`, with the padding of `slides` added to its last axes."""
    margins = [(slide.before, slide.after) for slide in slides]
    return b.pad(x, [*[(0, 0)] * (x.rank - len(slides)), *margins], filling=filling)


def unfold_axis(b: Builder, x: Value, axis: int, slide: Window, filling: float = 0) -> Value:
    """`x`, with `axis` replaced by two: the window's elements, and its positions."""
    frame = padded(b, x, [slide, *[Window()] * (x.rank - 1 - axis)], filling)
    return b.gather(frame, b.as_count(slide.taps(b, b.dim(x, axis))), axis)


def indices(b: Builder, places: Value) -> Value:
    """`places`, which are known not to be negative."""
    return b.as_count(places)


def places(b: Builder, sizes: Sequence[Size], slides: Sequence[Window]) -> Value:
    """[window elements, positions]: the indices in the flattened, padded image that the window meets."""
    table = b.const([[0]], "int64")
    for size, slide in zip(sizes, slides):
        outer = b.unsqueeze(table * (size + slide.before + slide.after), 1, 3)
        table = b.flatten(outer + b.unsqueeze(slide.taps(b, size), 0, 2), 2)
    return b.as_count(table)


def unfold(b: Builder, x: Value, slides: Sequence[Window], filling: float = 0) -> Value:
    """Every window, as [N, C, window elements, positions]."""
    return b.gather(b.flatten(padded(b, x, slides, filling), 1, 2), places(b, spatial(b, x), slides), 2)


def positions(b: Builder, x: Value, slides: Sequence[Window]) -> list[Size]:
    return [slide.positions(b, size) for slide, size in zip(slides, spatial(b, x))]


def per_channel(b: Builder, vector: Value, like: Value) -> Value:
    """A vector shaped to broadcast along the channels of `like`."""
    if like.shape is None:
        return b.reshape_to(vector, b.concat([b.vector([-1]), b.slice(b.ones_per_axis(like), 0, 2)], 0))
    return b.along(b.ranked(vector, 1), 1, like.rank)


def pair(slides: Sequence[Window], field: str) -> tuple[int, int]:
    """A field of the static slides of an image's rows and columns."""
    rows, columns = (getattr(slide, field) for slide in slides)
    return rows, columns


def as_plane(slides: Sequence[Window]) -> list[Window]:
    """The slides of an image, for those of an image or of a signal."""
    plane = list(slides)
    if len(plane) == 1:
        plane.insert(ROW_AXIS - 2, Window())
    return plane


def as_image(b: Builder, x: Value) -> Value:
    return b.unsqueeze(x, ROW_AXIS) if x.rank == 3 else x


def from_image(b: Builder, y: Value, rank: int) -> Value:
    return b.squeeze(y, ROW_AXIS) if rank == 3 else y
