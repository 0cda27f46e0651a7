"""Makes a ModelProto of our own from a file or a caller's message, with no large tensor or broken string in it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnx2mnn import limits
from onnx2mnn.converter.load import scan
from onnx2mnn.converter.load.faults import FETCH_AGAIN, ReadFault, too_deep
from onnx2mnn.converter.load.sources import ByteSource, read
from onnx2mnn.schema import sniff

_MAY_HOLD_WEIGHTS = (ModelProto, GraphProto, FunctionProto, NodeProto, AttributeProto)
_PLAIN_ATTRIBUTES = {AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING}


def parse_file(source: ByteSource) -> ModelProto:
    try:
        return _parse_skeleton(source)
    except ReadFault:
        found = sniff.sniff(bytes(read(source, 0, min(source.size, sniff.HEAD_BYTES))))
        if found and found is not sniff.ONNX:
            raise ReadFault(f"it is {found.what}", found.remedy) from None
        raise


def _parse_skeleton(source: ByteSource) -> ModelProto:
    data = scan.read_skeleton(source)
    try:
        is_text = _strings_are_text(data)
        model = ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        scan.audit(source)  # protobuf does not say what is wrong
        raise scan.damaged() from None
    return _finish(model, is_text)


def copy_message(model: ModelProto, borrow: Callable[[TensorProto, TensorProto], None]) -> ModelProto:
    """Copy `model`, but leave it to `borrow(original, copy)` to fill in each tensor that has raw data."""
    copy = ModelProto()
    _copy(model, copy, borrow, 0)
    return _finish(copy, _strings_are_text(copy.SerializeToString()))


def _copy(source: Any, target: Any, borrow: Callable[[TensorProto, TensorProto], None], graphs: int) -> None:
    if graphs > limits.MAX_NESTING + 1:
        raise too_deep()
    plain_node = isinstance(source, NodeProto) and all(a.type in _PLAIN_ATTRIBUTES for a in source.attribute)
    if isinstance(source, TensorProto) and source.HasField("raw_data"):
        borrow(source, target)
    elif plain_node or not isinstance(source, _MAY_HOLD_WEIGHTS):
        target.CopyFrom(source)
    else:
        target.SetInParent()
        for field, value in source.ListFields():
            if isinstance(value, Message):
                _copy(value, getattr(target, field.name), borrow, graphs + isinstance(value, GraphProto))
            elif field.message_type:
                for item in value:
                    _copy(item, getattr(target, field.name).add(), borrow, graphs + isinstance(item, GraphProto))
            else:
                _assign(target, field, value)


def _assign(message: Any, field: Any, value: Any) -> None:
    mend: Callable[[Any], Any] = as_text if field.type == field.TYPE_STRING else lambda item: item
    if isinstance(value, str | bytes | int | float):
        setattr(message, field.name, mend(value))
    else:
        getattr(message, field.name)[:] = list(map(mend, value))


def as_text(name: str | bytes) -> str:
    """Return a name as text.

    Protobuf gives bytes for one that is not valid UTF-8, such as one from a legacy code page.
    """
    return name if isinstance(name, str) else name.decode("utf-8", "backslashreplace")


def _finish(model: ModelProto, strings_are_text: bool) -> ModelProto:
    if not model.HasField("graph"):
        raise ReadFault("it holds no graph, so it is truncated or is not an ONNX model", FETCH_AGAIN)
    model.ClearField("training_info")
    if not strings_are_text:
        _mend_strings(model)
    return model


def _strings_are_text(data: bytes) -> bool:
    try:
        _make_strict_model().FromString(data)
    except DecodeError:
        return False
    return True


@functools.cache
def _make_strict_model() -> type[Message]:
    """Return ModelProto under proto3's rules, whose parser checks strings far faster than Python can."""
    file = descriptor_pb2.FileDescriptorProto.FromString(ModelProto.DESCRIPTOR.file.serialized_pb)
    file.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(ModelProto.DESCRIPTOR.full_name))


def _mend_strings(model: ModelProto) -> None:
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        for field, value in message.ListFields():
            if field.message_type:
                pending += [value] if isinstance(value, Message) else value
            elif field.type == field.TYPE_STRING:
                _assign(message, field, value)
