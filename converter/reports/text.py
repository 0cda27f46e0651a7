"""Formats figures, shapes and tables for the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from onnx2mnn.errors import printable

_MOST_NAMES = 8


def format_figure(value: float | str | None) -> str:
    """Format a figure in two digits. One that comes from a JSON report may be the text "inf" or "nan"."""
    return "" if value is None else f"{float(value):.1e}" if value else "0"


def format_shape(shape: Sequence[object] | None) -> str:
    return "" if shape is None else f"[{','.join('?' if size is None else str(size) for size in shape)}]"


def format_names(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the rows as aligned and indented lines. Every cell is made safe to print."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(72, max(map(len, column))) for column in zip(*cells)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def format_first_names(names: Sequence[str]) -> str:
    """List the first three names, and count the others."""
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
