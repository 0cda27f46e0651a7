"""Follows the runtime's fusion of copies, to find the calls in which it loses or misplaces elements.

The runtime defers a rearranged tensor until an op computes with it, and then fuses the whole chain of copies. It also
stores tensors for reasons of its own, which ends a chain and may hide a fault. So a fault is reported, not reproduced.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx2mnn import limits
from onnx2mnn.runtime_ref.mnn.call import JOINS, PACKED, Call, Tensor
from onnx2mnn.runtime_ref.mnn.copying import DESCRIBERS, whole
from onnx2mnn.runtime_ref.mnn.faults import Unreproduced
from onnx2mnn.runtime_ref.mnn.packed_copies import (
    Image,
    is_mistaken_for_nhwc,
    moves_vectors,
    unpacking_loses,
    vectors_go_astray,
)
from onnx2mnn.runtime_ref.mnn.plan import Node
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


class Stored(NamedTuple):
    """A tensor in memory."""

    shape: tuple[int, ...]
    layout: Layout


class Deferred:
    """A tensor that is so far only a list of copies. A loss in it is put down to `quirk`, and to `node`."""

    def __init__(self, like: Stored, parts: Sequence[Part], node: Node, quirk: str = "fused-slice") -> None:
        self.shape, self.layout = like
        self.parts, self.node, self.quirk, self.checked = parts, node, quirk, False
        self._spans: list[tuple[int, int, Part]] = []
        self._kinds: list[Part] = []

    def parts_near(self, reader: Copy) -> Iterator[Part]:
        """The parts that `reader` may meet, and two of each kind besides, since any one can prevent the fusion."""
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


class Part(NamedTuple):
    source: Stored | Deferred
    copy: Copy


def _in_memory(tensor: Tensor) -> Stored:
    return Stored(tensor.data.shape, tensor.layout)


class Fusion:
    """The deferred tensors of one pass through a graph, whose `outputs` are always stored."""

    def __init__(self, outputs: Sequence[int]) -> None:
        self._outputs = outputs
        self._deferred: dict[int, Deferred] = {}

    def follow(self, call: Call, outputs: Sequence[Tensor]) -> None:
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
        results: Sequence[Stored | Deferred] = ()
        if any(y.data.size for y in outputs):
            results = (_remembered(call, sources, outputs) if copying else ()) or _computed(call, sources, outputs)
        for index, result in zip(node.outputs, results):
            if index in self._outputs:
                _store(result)
            elif isinstance(result, Deferred):
                self._deferred[index] = result


def _remembered(call: Call, sources: Sequence[Stored | Deferred], outputs: Sequence[Tensor]) -> Sequence[Deferred]:
    """The op's deferred outputs. They are those of the last call, and so are checked only once, if nothing changed."""
    operands = () if call.op.type in JOINS else call.inputs[1:]
    settings = [x.data.tobytes() for x in operands if x.data.size <= 2 * limits.MAX_RANK]
    key = sources, settings, call.op.type in _SQUEEZES and call.history.setdefault("first size", outputs[0].data.size)
    if call.node.copied is None or call.node.copied[0] != key:
        call.node.copied = key, _deferred_outputs(call, sources, outputs)
    return call.node.copied[1]


def _deferred_outputs(call: Call, sources: Sequence[Stored | Deferred], outputs: Sequence[Tensor]) -> list[Deferred]:
    kind = call.op.type
    if kind in _VIEWS:
        return [_view(call, source, _in_memory(y)) for source, y in zip(sources, outputs)]
    if kind not in JOINS and not call.inputs[0].data.size:
        return []
    quirk = "fused-padding" if kind == "Padding" else "fused-slice"
    return [
        Deferred(_in_memory(y), [Part(sources[position], copy) for position, copy in parts], call.node, quirk)
        for y, parts in zip(outputs, DESCRIBERS[kind](call, outputs) or ())
    ]


def _view(call: Call, source: Stored | Deferred, like: Stored) -> Deferred:
    """A view takes over its operand's copies. A squeeze of a stored tensor makes one, and later resizes it."""
    if isinstance(source, Deferred):
        return Deferred(like, source.parts, source.node, source.quirk)
    size = math.prod(like.shape)
    stale = call.op.type in _SQUEEZES and call.history["first size"] > size
    parts = [Part(source, copy) for copy in whole(size, loose=stale)]
    return Deferred(like, parts, call.node, "squeeze-stale-strides" if stale else "fused-slice")


def _computed(call: Call, sources: Sequence[Stored | Deferred], outputs: Sequence[Tensor]) -> list[Deferred]:
    """Store the operands of an op that computes. Some ops first copy one into the layout that they work in."""
    kind, y = call.op.type, outputs[0]
    packs = kind in _PACK_THEIR_IMAGE and sources[0].layout == Layout.NCHW
    for position, source in enumerate(sources):
        if not isinstance(source, Deferred):
            continue
        if not position and (packs or kind == "Reduction"):
            source = _copy_of(source, Stored(source.shape, PACKED if packs else Layout.NCHW), source.node)
        elif kind == "BinaryOp" and source.layout != y.layout and math.prod(source.shape) == y.data.size > 1:
            source = _copy_of(source, _in_memory(y), source.node)
        _store(source)
    return [_copy_of(Stored(y.data.shape, PACKED), _in_memory(y), call.node)] if packs else []


def _copy_of(source: Stored | Deferred, like: Stored, node: Node) -> Deferred:
    return Deferred(like, [Part(source, copy) for copy in whole(math.prod(like.shape))], node)


def _store(tensor: Stored | Deferred) -> None:
    """Fuse a tensor's copies with those before them as far as the runtime does, and store what they then read."""
    waiting = [tensor]
    while waiting:
        target = waiting.pop()
        if isinstance(target, Stored) or target.checked:
            continue
        todo, final = list(target.parts), list[Part]()
        while todo:
            part = todo.pop()
            if len(todo) + len(final) == 0:  # at any stage, since the source may be stored for another reader
                _check_layouts(part, target)
            fused = _fused_with_source(part)
            final += [part] * (fused is None)
            todo += fused or ()
        _check_packed(final, target)
        if len(final) == 1:
            _check_layouts(final[0], target)
        waiting += dict.fromkeys(part.source for part in final)
        target.checked = True


def _fused_with_source(part: Part) -> list[Part] | None:
    source = part.source
    if isinstance(source, Stored):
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
    packed = [(copy, Image.of(source.shape)) for source, copy in parts if source.layout == PACKED]
    if not packed:
        return
    image = Image.of(target.shape)
    if target.layout == PACKED and len(packed) == len(parts) and all(moves_vectors(*pair, image) for pair in packed):
        if any(vectors_go_astray(*pair, image) for pair in packed):
            raise Unreproduced("packed-copy-steps", "the runtime misplaces vectors in a copy between packed tensors")
    elif any(unpacking_loses(*pair) for pair in packed):
        raise Unreproduced("fused-slice", _LOSSES["fused-slice"].format("a packed tensor"))


def _check_layouts(part: Part, target: Deferred) -> None:
    """The only copy between a packed and a plain tensor is run as a change to or from NHWC, if its sizes fit that."""
    (source, copy), packs = part, target.layout == PACKED
    if (source.layout == PACKED) == packs or not copy.size == math.prod(source.shape) == math.prod(target.shape):
        return
    if is_mistaken_for_nhwc(copy, Image.of(target.shape if packs else source.shape), packs):
        raise Unreproduced("transpose-as-layout", "the runtime takes a transposition for a change of layout")
