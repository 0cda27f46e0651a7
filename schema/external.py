"""Moves a net's weights into the `.weight` file that the runtime looks for beside the model."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Iterator

import numpy as np

from onnx2mnn.schema.enums import BinaryKind, DataType, Layout
from onnx2mnn.schema.lazy import Array, Held, Lazy
from onnx2mnn.schema.naming import CHECKED
from onnx2mnn.schema.net import Blob, Net, Op, all_ops, make_op
from onnx2mnn.schema.params import Binary, CodedWeights, Conv, Reshape
from onnx2mnn.schema.table import Table, changed, fields_of
from onnx2mnn.schema.writer import raw_chunks

_MISMATCH = "the .weight file is missing, cut short, or that of another model"
_WORTH_MOVING = 1024
_BLOB_FIELDS = ("float32s", "int32s", "int8s", "uint8s")


class WeightFile:
    """Takes the large vectors out of `net`, which then refers to this file. Equal ones are stored once.

    The file ends in a checksum, which `net` compares with its own copy. So `net` is complete only once `chunks` has
    been gone through.
    """

    def __init__(self, net: Net) -> None:
        self.size = 0
        self._parts: list[Lazy] = []
        self._offsets: dict[Hashable, int] = {}
        for op in sorted(all_ops(net), key=lambda op: isinstance(op.main, Blob)):  # a table may be a layer's weight too
            self._move(op)
        self._complement = self._add_check(net) if self._parts and CHECKED in net.tensors else None

    def chunks(self) -> Iterator[memoryview]:
        checksum = 0
        for part in self._parts:
            for chunk in raw_chunks(part):
                checksum = zlib.crc32(chunk, checksum)
                yield chunk
        if self._complement is not None:
            word = checksum >> 2 | 1 << 30  # nothing like the zeros and small numbers that memory is left with
            self._complement[0] = 1 - word
            yield memoryview(word.to_bytes(4, "little"))

    def _add_check(self, net: Net) -> Array:
        """Reshape one element to the sum of the stored checksum and its complement, which fails unless that is 1."""
        checked = net.tensors.index(CHECKED)
        at = next(i for i, op in enumerate(net.ops) if checked in (op.outputs or ()))
        (zero, *others), first, complement = net.ops[at].inputs or (), len(net.tensors), np.zeros(1, np.int32)
        steps: list[tuple[str, Table, list[int]]] = [
            ("Const", Blob(dims=[1], dtype=DataType.INT32, external=[self.size, 4]), []),
            ("Const", Blob(dims=[1], dtype=DataType.INT32, int32s=complement), []),
            ("BinaryOp", Binary(kind=BinaryKind.ADD, dtype=DataType.INT32), [first, first + 1]),
            ("Reshape", Reshape(layout=Layout.NCHW), [zero, first + 2]),
        ]
        added = [
            make_op(kind, table, inputs, [index], _MISMATCH) for index, (kind, table, inputs) in enumerate(steps, first)
        ]
        net.ops = [*net.ops[:at], *added, changed(net.ops[at], inputs=[first + 3, *others]), *net.ops[at + 1 :]]
        net.tensors = [*net.tensors, *(f"~{first + step}~checksum" for step in range(len(steps)))]
        net.tensor_count, self.size = len(net.tensors), self.size + 4
        return complement

    def place_codes(self, coded: CodedWeights, *after: Lazy) -> list[int] | None:
        """Add codes and their scales to the file, and return their offset and their sizes."""
        scales = _as_vector(coded, "alpha" if coded.alpha_fp16 is None else "alpha_fp16")
        return self._place(_as_vector(coded, "buffer"), scales, *after)

    def _move(self, op: Op) -> None:
        table = op.main
        if isinstance(table, Blob):
            name = next((name for name in _BLOB_FIELDS if getattr(table, name) is not None), _BLOB_FIELDS[0])
            if place := self._place(_as_vector(table, name)):
                stub = np.zeros(2, np.uint8) if table.dtype == DataType.HALF else None  # the loader insists on one
                op.main = changed(table, external=place, **{name: stub})
        elif isinstance(table, Conv) and table.coded:
            coded = table.coded
            if place := self.place_codes(coded, _as_vector(table, "bias")):
                coded = changed(coded, buffer=None, alpha=None, alpha_fp16=None)
                sizes = place[:3] if table.bias is None else [*place, 0]  # an empty bias would be read as zeros
                op.main = changed(table, external=sizes, coded=coded, bias=None)
        elif isinstance(table, Conv) and (place := self._place(_as_vector(table, "weight"), _as_vector(table, "bias"))):
            op.main = changed(table, external=place, weight=None, bias=None)

    def _place(self, *parts: Lazy) -> list[int] | None:
        """Add `parts` end to end, and return their offset and then their sizes.

        The result is None if they are too small to move.
        """
        if parts[0].nbytes < _WORTH_MOVING:
            return None
        key = tuple(part.identify() for part in parts)
        if key not in self._offsets:
            self._offsets[key] = self._offsets[key[:1]] = self.size
            self._parts += parts
            self.size += sum(part.nbytes for part in parts)
        return [self._offsets[key], *(part.nbytes for part in parts)]


def _as_vector(table: Table, name: str) -> Lazy:
    """Return a table's vector in the element type that the file has for it."""
    data: Array | Lazy | None = getattr(table, name)
    lazy = data if isinstance(data, Lazy) else Held(np.asarray([] if data is None else data))
    return lazy.astype("<" + fields_of(type(table))[name].code)
