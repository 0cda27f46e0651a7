"""Tells a .mnn file from an ONNX model."""

from __future__ import annotations

from pathlib import Path

from onnx2mnn.schema import sniff


def is_mnn(path: Path) -> bool:
    try:
        with sniff.open_regular(path) as file:
            found = sniff.sniff(file.read(sniff.HEAD_BYTES))
    except OSError:
        found = None  # the reader says why
    return found is sniff.MNN or (found is not sniff.ONNX and path.suffix.lower() == ".mnn")
