"""Tells ONNX models apart by their contents, so that a converted file can name the model that it was made from."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from pathlib import Path

_CHUNK_BYTES = 4 << 20
"""This runs beside the compiler, and waits for the interpreter's lock with every chunk."""


def fingerprint_model(parts: Iterable[Path | bytes]) -> str:
    """Return the size and the CRC-32 of a model's files, or of its bytes.

    That tells a retrained model from the original. It is no defence against a forgery, but a cryptographic hash would
    take as long as the rest of a large conversion.
    """
    sums = sorted(map(_sum_part, parts))
    return f"{sum(size for size, _ in sums)}-{zlib.crc32(repr(sums).encode()):08x}"


def _sum_part(part: Path | bytes) -> tuple[int, int]:
    if isinstance(part, bytes):
        return len(part), zlib.crc32(part)
    with part.open("rb") as file:
        checksum, chunk = 0, memoryview(bytearray(min(part.stat().st_size + 1, _CHUNK_BYTES)))
        while count := file.readinto(chunk):
            checksum = zlib.crc32(chunk[:count], checksum)
        return file.tell(), checksum
