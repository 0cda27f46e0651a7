"""Lays a compiled model out as the bytes of its file, and of its `.weight` file if it needs one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx2mnn import limits
from onnx2mnn.errors import Problem, RefusedError
from onnx2mnn.schema.external import WeightFile
from onnx2mnn.schema.writer import Encoded
from onnx2mnn.transforms.backend.compilation import Compilation
from onnx2mnn.transforms.pipeline import pause_collector


class EncodedModel:
    """Holds a file that is ready to be written: everything but the weights' bytes. It refuses one that is too large."""

    @pause_collector()
    def __init__(self, compiled: Compilation) -> None:
        self._compiled, net = compiled, compiled.net
        self._weights = WeightFile(net) if compiled.options.has_weight_file else None
        self._encoded = Encoded(net)
        if self._weights is None and self._encoded.size > limits.MAX_FILE_BYTES:
            compiled.note("weights", "it is over 2 GiB, so its weights are in a .weight file; keep the two together")
            self._weights, self._encoded = WeightFile(net), Encoded(net)
        if self._encoded.size > limits.MAX_FILE_BYTES or self._encoded.table_count > limits.MAX_TABLES:
            cause = "the file would be too large for the runtime to load"
            raise RefusedError(compiled.name, [Problem("limit", cause, "split the model with --outputs")])

    def iter_weight_chunks(self) -> Iterator[bytes | memoryview] | None:
        weights = self._weights
        return self._show_progress(weights.chunks(), weights.size, "the weights") if weights else None

    def iter_model_chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the model's bytes. They hold the checksum of external weights, so those must be written first."""
        encoded = Encoded(self._compiled.net) if self._weights else self._encoded
        yield from self._show_progress(encoded.chunks(), encoded.size, "the model")

    def _show_progress(
        self, chunks: Iterable[bytes | memoryview], size: int, what: str
    ) -> Iterator[bytes | memoryview]:
        done = 0
        for chunk in chunks:
            self._compiled.progress(f"writing {what}: {done / max(size, 1):.0%}")
            done += len(chunk)
            yield chunk
