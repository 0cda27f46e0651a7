"""Finds the two ends of a decoder: the table that the engine looks tokens up in, and the head."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from onnx2mnn.schema.lazy import Array, Lazy, cut
from onnx2mnn.transforms.ir import Op, ops
from onnx2mnn.transforms.ir.evaluation import operands_of
from onnx2mnn.transforms.llm.decoder import Decoder, Lengths, Unrecognised
from onnx2mnn.transforms.llm.rows import Rows


class Embedding(NamedTuple):
    """The table of token embeddings, and the `rows` that the model looks up in it."""

    rows: Rows
    table: Lazy
    """[vocabulary, hidden size]."""


class Head(NamedTuple):
    """The last projection, and the elementwise ops `after` it. Each position's logits come from its own row."""

    product: Op
    rows: Rows
    weight: Lazy
    """[vocabulary, hidden size]."""
    after: list[Op]


class _ComputedTable(Lazy):
    """A table that takes more than one lookup, such as codes and their scales."""

    def __init__(self, decoder: Decoder, rows: Rows, count: int) -> None:
        super().__init__((count, rows.length), np.float32, self)
        self.decoder, self.rows = decoder, rows

    def read(self) -> Array:
        return self.part(0, 0, self.shape[0])

    def part(self, axis: int, start: int, stop: int) -> Array:
        if axis:
            return cut(self.read(), axis, start, stop)
        given = {self.decoder.ids: np.arange(start, stop)[None]}
        return self.rows.to_rows(self.decoder.evaluate([self.rows.value], Lengths(stop - start, 0), given)[0])


def find_embedding(decoder: Decoder, apart: Container[Op] = (), is_whole: bool = False) -> Embedding:
    """Find the first float value through which alone the ids reach the logits. All before it must be per token.

    The ops `apart` may read the ids too. If the lookup `is_whole` model, the value is its output.
    """
    live = [op for op in decoder.live if not isinstance(op.prim, ops.Shape) and op not in apart]
    last_use = {x: op for op in live for x in operands_of(op)}
    waiting, lookups = {decoder.ids}, []
    for op in live:
        if waiting.isdisjoint(operands_of(op)):
            continue
        y = op.outputs[0]
        if isinstance(op.prim, ops.Gather) and op.inputs[0].const and op.inputs[2].scalar == 0:
            lookups.append(op)
        elif not isinstance(op.prim, ops.View) and not (
            isinstance(op.prim, ops.Elementwise) and all(x.const or x in waiting for x in op.inputs)
        ):
            reader = next((last_use[x] for x in waiting if not x.is_float), op)
            raise Unrecognised("it reads the token ids, and the engine gives only their embeddings", reader.outputs[0])
        waiting = {x for x in waiting if last_use[x] is not op} | {y}
        if len(waiting) == 1 and y.is_float and lookups and (y is decoder.logits or not is_whole):
            table, ids, _ = lookups[0].inputs
            rows, count = Rows.of(decoder, y), table.length(0)
            (looked_up,) = decoder.evaluate([ids], Lengths(count, 0), {decoder.ids: np.arange(count)[None]})
            computed = _ComputedTable(decoder, rows, count)
            direct = op is lookups[0] and np.array_equal(looked_up.ravel(), np.arange(count))
            if table.const and table.is_float and (direct or are_equal(table.const, computed)):
                return Embedding(rows, table.const.reshape(computed.shape))  # as a recipe, which shows its codes
            return Embedding(rows, computed)
    raise Unrecognised("the token ids are not looked up in a table", None)


def find_head(decoder: Decoder) -> Head | None:
    """Find the head, or return None unless the logits are a projection of each position and then elementwise ops."""
    y, after = decoder.logits, list[Op]()
    count = y.dims[-1]
    while y.op and y.dims[-1:] == (count,):
        x, *others = y.args
        match y.prim:
            case ops.MatMul(transpose_a=False, transpose_b=flipped) if others[0].const and others[0].rank == 2:
                if decoder.shape_at(x, Lengths(1, 0)) == decoder.shape_at(x, Lengths(2, 0)):
                    return None
                rows = Rows.of(decoder, x)
                weight = others[0].const if flipped else others[0].const.transpose((1, 0))
                return Head(y.op, rows, weight, after) if rows.length == weight.shape[1] else None
            case ops.View() | ops.Assume():
                pass
            case ops.Elementwise() if all(z.const and (z.size == 1 or z.size == count == z.dims[-1]) for z in others):
                after.insert(0, y.op)
            case _:
                return None
        y = x
    return None


def are_equal(first: Lazy, second: Lazy) -> bool:
    """Return whether two float32 arrays hold the same numbers.

    Exporters often store a tied head as a transposed copy.
    """
    if first.shape != second.shape:
        return False
    return first.key == second.key or all(map(np.array_equal, first.windows(), second.windows()))
