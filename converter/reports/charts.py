"""Defines the data of a chart, which the macro `chart` of `templates/parts.html` draws."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

BLUE, ORANGE, GREEN, RED, GREY = "#2f7bd8", "#e08a1e", "#1a9f57", "#d1242f", "#888"


class ChartAxis(NamedTuple):
    """Spans a range from 0 to `high`, or with `decades` a logarithmic one that ends at 1.

    `ticks` has labels by value.
    """

    high: float = 1
    ticks: Mapping[float, str] = {}
    decades: int = 0

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies. One beyond an end lies on that end."""
        if self.decades:
            return 1 + math.log10(min(max(value, 10.0**-self.decades), 1)) / self.decades
        return min(value / self.high, 1)


class Mark(NamedTuple):
    """Describes a point, or a bar if it has a `width`. A `link` is the id of a table's row, and shows the `title`."""

    x: float
    y: float
    label: str = ""
    link: str = ""
    title: str = ""
    width: float = 0


class Series(NamedTuple):
    """Holds marks of one colour. They are joined by a `line`, or drawn as dots of a `radius`, or both."""

    name: str
    colour: str
    marks: Sequence[Mark]
    line: Literal["", "solid", "dashed"] = ""
    radius: float = 0
    id: str = ""


@dataclass
class Chart:
    """Describes a drawing that is 1,000 units wide, with its legend and its caption below it."""

    left: ClassVar[int] = 70
    right: ClassVar[int] = 980
    top: ClassVar[int] = 20

    title: str
    x: ChartAxis
    y: ChartAxis
    series: Sequence[Series]
    caption: str = ""
    bottom: int = 210

    def column(self, x: float) -> float:
        return round(self.left + (self.right - self.left) * self.x.share(x), 2)

    def row(self, y: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * self.y.share(y), 1)
