"""Seeded damage to files and to messages, for fuzzing. ONNX2MNN_FUZZ_RUNS sets how many inputs each fuzzer tries."""

import os
import struct

from google.protobuf.message import Message

RUNS = int(os.environ.get("ONNX2MNN_FUZZ_RUNS", 400))

NUMBERS = [0, 1, 2, 3, 5, 6, 7, 8, 16, 22, 127, 4096, 4097, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, -1, -2, -(2**31)]
TEXTS = ["", "x", "y", "w", "F", "local", "ai.onnx", "\0", "\x001", "\x1b[2J", "location", "offset", "length", "axis"]
TEXTS += [".", "..", "../w.bin", "sub", "w.bin/", "model.onnx", "a" * 5000, "-1", "1e3", "٣", "9" * 5000, "4", "7999"]
TEXTS += ["Add", "Cast", "Concat", "Constant", "Gemm", "If", "Loop", "Pad", "PRelu", "Reshape", "Split", "Upsample"]


def mutate_bytes(rng, data):
    """Weights are zeros in the seeds, so favouring the other bytes aims at the structure."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        if not data:
            break
        spots = [rng.randrange(len(data)) for _ in range(200)]
        at, size = next((spot for spot in spots if data[spot]), spots[0]), rng.choice([1, 2, 4, 30])
        match rng.randrange(8):
            case 0 | 1:
                data[at] ^= 1 << rng.randrange(8)
            case 2 | 3:
                data[at] = rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])
            case 4:
                data[at & ~3 : (at & ~3) + 4] = struct.pack("<I", rng.choice(NUMBERS) % 2**32)
            case 5:
                data[at:at] = rng.choice([rng.randbytes(size), b"\xff" * size])
            case 6:
                data[at : at + size] = data[spots[1] : spots[1] + size]
            case 7:
                del data[at : rng.choice([at + size, len(data)])]
    return bytes(data)


def mutate_message(rng, original):
    """Damage that leaves the wire format valid, and so reaches the checks behind the parser."""
    root = type(original)()
    root.CopyFrom(original)
    for _ in range(rng.choice([1, 1, 2, 4])):
        messages = [root]
        for message in messages:
            for field, value in message.ListFields():
                if field.message_type:
                    messages += [value] if isinstance(value, Message) else value
        message = rng.choice(messages)
        fields = [field for field, _ in message.ListFields()]
        field = rng.choice(fields if fields and rng.random() < 0.8 else list(message.DESCRIPTOR.fields))
        _mutate_field(rng, message, field, messages)
    return root.SerializeToString()


def _mutate_field(rng, message, field, messages):
    value = getattr(message, field.name)
    repeated = hasattr(value, "extend")
    if rng.random() < 0.15:
        message.ClearField(field.name)
    elif repeated and value and rng.random() < 0.3:
        del value[rng.randrange(len(value))]
    elif field.message_type:
        donors = [other for other in messages if other.DESCRIPTOR is field.message_type]
        data = rng.choice(donors).SerializeToString() if donors else b""
        (value.add() if repeated else value).MergeFromString(data)
    elif not repeated:
        setattr(message, field.name, _scalar(rng, field))
    elif value and rng.random() < 0.6:
        value[rng.randrange(len(value))] = _scalar(rng, field)
    else:
        value.append(_scalar(rng, field))


def _scalar(rng, field):
    if field.enum_type:
        return rng.choice(list(field.enum_type.values_by_number))
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        text = rng.choice(TEXTS)
        return text if field.type == field.TYPE_STRING else text.encode()
    low, high = {field.TYPE_INT32: (-(2**31), 2**31), field.TYPE_UINT64: (0, 2**64)}.get(field.type, (-(2**63), 2**63))
    return rng.choice([number for number in NUMBERS if low <= number < high])
