"""Prints text safely, and shows what commands say about a conversion."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from onnx2mnn.errors import printable

if TYPE_CHECKING:
    from onnx2mnn.converter.results import Conversion
    from onnx2mnn.transforms.ir.notes import Note


def echo(text: str, *, nl: bool = True, err: bool = False) -> None:
    """Print text. No narrow encoding, closed pipe or failing standard error stops a command or changes its status."""
    stream = sys.stderr if err else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    try:
        click.echo(text, nl=nl, err=err, color=False if os.environ.get("NO_COLOR") else None)
    except OSError as error:
        if not err and error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is Windows' word for the first
            raise
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def format_note(note: Note) -> str:
    if not note.nodes:
        return printable(note.text)
    which = "node" if len(note.nodes) == 1 else f"{len(note.nodes)} nodes, first"
    return printable(f"{note.text} ({which} {note.nodes[0]})")


def show_notes(notes: Iterable[Note]) -> None:
    for note in notes:
        echo(f"{'warning' if note.topic == 'random' else 'note'}: {format_note(note)}", err=True)


def show_conversion(done: Conversion) -> None:
    show_notes(done.notes)
    before = f"{done.source_nodes:,} nodes, {format_size(done.source_bytes)}"
    after = f"{done.ops:,} ops, {format_size(done.bytes)}"
    echo(printable(f"wrote {' and '.join(map(str, done.files))}: {before} -> {after}"))
