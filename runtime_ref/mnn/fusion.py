"""Follows the runtime's fusion of copies, to find the calls in which it loses or misplaces elements.

The runtime defers a rearranged tensor until an op computes with it, and then fuses the whole chain of copies. It also
stores tensors for reasons of its own, which ends a chain and may hide a fault. So a fault is reported, not reproduced.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from onnx2mnn import limits
from onnx2mnn.runtime_ref.mnn import packed_copies
from onnx2mnn.runtime_ref.mnn.call import JOINS, PACKED, OpCall, Tensor
from onnx2mnn.runtime_ref.mnn.copying import DESCRIBERS, contiguous_copy
from onnx2mnn.runtime_ref.mnn.faults import Unreproduced
from onnx2mnn.runtime_ref.mnn.plan import LoadedOp
from onnx2mnn.runtime_ref.mnn.strided import Copy, fuse
from onnx2mnn.schema.enums import Layout

_SQUEEZES = {"ExpandDims", "Flatten", "Squeeze", "Unsqueeze"}
_VIEWS = {*_SQUEEZES, "Identity", "Reshape"}
_READ_ONLY_SHAPES = {"Rank", "Shape", "Size"}
_PACK_THEIR_IMAGE = {
    "Convolution",
    "ConvolutionDepthwise",
    "Deconvolution",
    "DeconvolutionDepthwise",
    "Interp",
    "Pooling",
}
_LOSSES = {
    "fused-padding": "a copy that the runtime fuses with the padding of {} loses elements",
    "fused-slice": "a copy that the runtime fuses with that of {} loses elements",
    "squeeze-stale-strides": "{} keeps the strides of an earlier call, so that a copy of it loses elements",
}


class StoredTensor(NamedTuple):
    """Describes a tensor whose values the runtime has in memory."""

    shape: tuple[int, ...]
    layout: Layout


class Deferred:
    """Describes a tensor that is so far only a list of copies. Lost elements in it are blamed on `quirk` and `node`."""

    def __init__(self, like: StoredTensor, parts: Sequence[Part], node: LoadedOp, quirk: str = "fused-slice") -> None:
        self.shape, self.layout = like
        self.parts, self.node, self.quirk, self.checked = parts, node, quirk, False
        self._spans: list[tuple[int, int, Part]] = []
        self._kinds: list[Part] = []

    def parts_near(self, reader: Copy) -> Iterator[Part]:
        """Yield the parts that `reader` may meet, and two of each kind besides. Any one can prevent the fusion."""
        if not self._spans:
            self._spans = [(part.copy.write_at, part.copy.last_written, part) for part in self.parts]
            kinds: dict[object, list[Part]] = {}
            for part in self.parts:
                finest = min((axis.write for axis in part.copy.axes), default=limits.MAX_ELEMENTS)
                kinds.setdefault((part.copy.axes, part.copy.write_at % finest), []).append(part)
            self._kinds = [part for alike in kinds.values() for part in (alike[:1] + alike[1:][-1:])]
        first, last = reader.read_at, reader.last_read
        yield from (part for part in self._kinds if part.copy.write_at > last or part.copy.last_written < first)
        yield from (part for low, high, part in self._spans if low <= last and high >= first)


AnyTensor: TypeAlias = StoredTensor | Deferred


class Part(NamedTuple):
    source: AnyTensor
    copy: Copy


def _in_memory(tensor: Tensor) -> StoredTensor:
    return StoredTensor(tensor.data.shape, tensor.layout)


class Fusion:
    """Tracks the deferred tensors of one pass through a graph, whose `outputs` are always stored."""

    def __init__(self, outputs: Sequence[int]) -> None:
        self._outputs = outputs
        self._deferred: dict[int, Deferred] = {}

    def follow(self, call: OpCall, outputs: Sequence[Tensor]) -> None:
        """Take note of an op that has run. Raises `Unreproduced` if a tensor that it stores would be wrong."""
        node, kind = call.node, call.op.type
        for index in node.outputs:
            self._deferred.pop(index, None)
        if not node.inputs or kind in _READ_ONLY_SHAPES:
            return
        copying = kind in _VIEWS or kind in DESCRIBERS
        if not (copying or kind in _PACK_THEIR_IMAGE) and self._deferred.keys().isdisjoint(node.inputs):
            return
        sources = [self._deferred.get(index) or _in_memory(x) for index, x in zip(node.inputs, call.inputs)]
        results: Sequence[AnyTensor] = ()
        if any(y.data.size for y in outputs):
            results = _defer_cached(call, sources, outputs) if copying else ()
            results = results or _store_operands(call, sources, outputs)
        for index, result in zip(node.outputs, results):
            if index in self._outputs:
                _store(result)
            elif isinstance(result, Deferred):
                self._deferred[index] = result


def _defer_cached(call: OpCall, sources: Sequence[AnyTensor], outputs: Sequence[Tensor]) -> Sequence[Deferred]:
    """Return the op's deferred outputs.

    They are those of the last call, and so are checked only once, if nothing changed.
    """
    operands = () if call.op.type in JOINS else call.inputs[1:]
    settings = [x.data.tobytes() for x in operands if x.data.size <= 2 * limits.MAX_RANK]
    key = sources, settings, call.op.type in _SQUEEZES and call.history.setdefault("first size", outputs[0].data.size)
    if call.node.copied is None or call.node.copied[0] != key:
        call.node.copied = key, _defer_outputs(call, sources, outputs)
    return call.node.copied[1]


def _defer_outputs(call: OpCall, sources: Sequence[AnyTensor], outputs: Sequence[Tensor]) -> list[Deferred]:
    kind = call.op.type
    if kind in _VIEWS:
        return [_defer_view(call, source, _in_memory(y)) for source, y in zip(sources, outputs)]
    if kind not in JOINS and not call.inputs[0].data.size:
        return []
    quirk = "fused-padding" if kind == "Padding" else "fused-slice"
    return [
        Deferred(_in_memory(y), [Part(sources[position], copy) for position, copy in parts], call.node, quirk)
        for y, parts in zip(outputs, DESCRIBERS[kind](call, outputs) or ())
    ]


def _defer_view(call: OpCall, source: AnyTensor, like: StoredTensor) -> Deferred:
    """Defer a view, which takes over its operand's copies.

    A squeeze of a stored tensor makes one copy, and only resizes it in later calls.
    """
    if isinstance(source, Deferred):
        return Deferred(like, source.parts, source.node, source.quirk)
    size = math.prod(like.shape)
    stale = call.op.type in _SQUEEZES and call.history["first size"] > size
    parts = [Part(source, copy) for copy in contiguous_copy(size, loose=stale)]
    return Deferred(like, parts, call.node, "squeeze-stale-strides" if stale else "fused-slice")


def _store_operands(call: OpCall, sources: Sequence[AnyTensor], outputs: Sequence[Tensor]) -> list[Deferred]:
    """Store the operands of an op that computes. Some ops first copy one into the layout that they work in."""
    kind, y = call.op.type, outputs[0]
    packs = kind in _PACK_THEIR_IMAGE and sources[0].layout == Layout.NCHW
    for position, source in enumerate(sources):
        if not isinstance(source, Deferred):
            continue
        if not position and (packs or kind == "Reduction"):
            source = _defer_copy(source, StoredTensor(source.shape, PACKED if packs else Layout.NCHW), source.node)
        elif kind == "BinaryOp" and source.layout != y.layout and math.prod(source.shape) == y.data.size > 1:
            source = _defer_copy(source, _in_memory(y), source.node)
        _store(source)
    return [_defer_copy(StoredTensor(y.data.shape, PACKED), _in_memory(y), call.node)] if packs else []


def _defer_copy(source: AnyTensor, like: StoredTensor, node: LoadedOp) -> Deferred:
    return Deferred(like, [Part(source, copy) for copy in contiguous_copy(math.prod(like.shape))], node)


def _store(tensor: AnyTensor) -> None:
    """Fuse a tensor's copies with those before them as far as the runtime does, and store what they then read."""
    waiting = [tensor]
    while waiting:
        target = waiting.pop()
        if isinstance(target, StoredTensor) or target.checked:
            continue
        todo, final = list(target.parts), list[Part]()
        while todo:
            part = todo.pop()
            if len(todo) + len(final) == 0:  # at any stage, since the source may be stored for another reader
                _check_layouts(part, target)
            fused = _fuse_with_source(part)
            final += [part] * (fused is None)
            todo += fused or ()
        _check_packed(final, target)
        if len(final) == 1:
            _check_layouts(final[0], target)
        waiting += dict.fromkeys(part.source for part in final)
        target.checked = True


def _fuse_with_source(part: Part) -> list[Part] | None:
    source = part.source
    if isinstance(source, StoredTensor):
        return None
    parts, loses = [], False
    for writer in source.parts_near(part.copy):
        if (fused := fuse(writer.copy, part.copy)) is None:
            return None
        parts += [Part(writer.source, fused.copy)] if fused.copy else []
        loses |= fused.loses
    if loses:
        raise Unreproduced(source.quirk, _LOSSES[source.quirk].format(source.node.label))
    return parts


def _check_packed(parts: Sequence[Part], target: Deferred) -> None:
    """Check the copies that read packed tensors."""
    packed = [(copy, packed_copies.PackedSizes.of(source.shape)) for source, copy in parts if source.layout == PACKED]
    if not packed:
        return
    image = packed_copies.PackedSizes.of(target.shape)
    if (
        target.layout == PACKED
        and len(packed) == len(parts)
        and all(packed_copies.moves_vectors(*pair, image) for pair in packed)
    ):
        if any(packed_copies.misplaces_vectors(*pair, image) for pair in packed):
            raise Unreproduced("packed-copy-steps", "the runtime misplaces vectors in a copy between packed tensors")
    elif any(packed_copies.loses_when_unpacked(*pair) for pair in packed):
        raise Unreproduced("fused-slice", _LOSSES["fused-slice"].format("a packed tensor"))


def _check_layouts(part: Part, target: Deferred) -> None:
    """Check a lone copy between a packed and a plain tensor, which runs as a change of layout if its sizes fit one.

    That change is to or from NHWC.
    """
    (source, copy), packs = part, target.layout == PACKED
    if (source.layout == PACKED) == packs or not copy.size == math.prod(source.shape) == math.prod(target.shape):
        return
    if packed_copies.is_mistaken_for_nhwc(
        copy, packed_copies.PackedSizes.of(target.shape if packs else source.shape), packs
    ):
        raise Unreproduced("transpose-as-layout", "the runtime takes a transposition for a change of layout")
