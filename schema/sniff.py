"""Opens an input file, and says what it is when it is not what was asked for."""

from __future__ import annotations

import io
import os
import re
import stat
import struct
from pathlib import Path
from typing import NamedTuple

from onnx2mnn.errors import BadFileError, UsageError, printable

HEAD_BYTES = 4096


class Format(NamedTuple):
    """Describes a kind of file for a message: `what` follows "it is", and `remedy` says how to get a model."""

    what: str
    remedy: str


ONNX = Format("an ONNX model", "check the order of the arguments, or convert it with `onnx2mnn convert`")
MNN = Format("already an MNN model", "pass the .onnx file that it was made from")

_DOWNLOAD = "download the model again, from the link to the raw file"
_UNPACK = "unpack it and pass the model inside"
_TORCH = Format("a PyTorch checkpoint", "export the model with torch.onnx.export")
_SIGNATURES = {
    rb"\Z": Format("empty (0 bytes)", "download or export the model again"),
    rb"version https://(git-lfs|hawser)": Format("a Git LFS pointer", "fetch the real file with `git lfs pull`"),
    rb"(\.\./)*(/annex|\.git/annex)/objects/": Format("a git-annex pointer", "fetch the file with `git annex get`"),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)": Format("an HTML page", _DOWNLOAD),
    rb"(\xef\xbb\xbf)?\s*<\?xml": Format("an XML document, such as a server's error page", _DOWNLOAD),
    rb"\x1f\x8b\x08": Format("a gzip archive", "unpack it with gunzip or tar and pass the model inside"),
    rb"PK\x03\x04.*/(data\.pkl|constants\.pkl|\.data/)": _TORCH,
    rb"PK\x03\x04.{26}[ -~]+\.npy": Format("a NumPy .npz archive", "pass the model here, and arrays with --inputs"),
    rb"PK(\x03\x04|\x05\x06)": Format("a zip archive", _UNPACK),
    rb"BZh\d1AY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf\x27\x1c|Rar!\x1a": Format("a compressed archive", _UNPACK),
    rb"[^\x08].{256}ustar(\x0000|  \0)": Format("a tar archive", _UNPACK),
    rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": _TORCH,
    rb"\x80(\x02[c}\]]|\x03[c}\]]|[\x04\x05]\x95)": Format("a Python pickle, which is never loaded", "export to ONNX"),
    rb'.{4}\0{4}\{\s*"': Format("a safetensors file, weights with no graph", "export the model to ONNX"),
    rb".{4}TFL3": Format("a TFLite model", "convert it to ONNX first, for example with tf2onnx"),
    rb".{4}ORTM": Format("an ONNX Runtime (ORT format) model", "pass the .onnx file that it was made from"),
    rb".{4}ET\d\d": Format("an ExecuTorch program", "export the model with torch.onnx.export"),
    rb"GGUF": Format("a GGUF model", "export the original model to ONNX"),
    rb"\x89HDF\r\n": Format("an HDF5 file, such as a Keras model", "convert it to ONNX first"),
    rb"\x93NUMPY": Format("a NumPy .npy array", "pass the model here, and arrays with --inputs"),
    rb'\s*(\{\s*["}]|\[\s*[{"])': Format("JSON text", _DOWNLOAD),
    rb"\s*<?\s*ir_version\s*:": Format("ONNX in text form", "save it in binary form with onnx.save"),
    rb"\0{64}": Format("filled with zeros, as an unfinished download is", "download the model again"),
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": ONNX,
}


def sniff(head: bytes) -> Format | None:
    """Return the format of a file that starts with `head`, or None if it is not recognised."""
    for pattern, found in _SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            return found
    if _is_flatbuffer(head):
        return MNN
    if re.fullmatch(rb"[\t\r\n -~]+", head):
        return Format(f"text that begins {head[:60].decode().strip()!r}", _DOWNLOAD)
    return None


def _is_flatbuffer(head: bytes) -> bool:
    """Return whether `head` has a root table with a list of ops, since MNN files carry no identifier."""
    try:
        (root,) = struct.unpack_from("<I", head)
        vtable = root - struct.unpack_from("<i", head, root)[0]
        size, _, *slots = struct.unpack_from("<6H", head, vtable)
    except struct.error:
        return False
    return bool(vtable >= 4 and root % 4 == 0 and size % 2 == 0 and 12 <= size <= 64 and slots[3])


def open_regular(path: Path) -> io.FileIO:
    """Open a file for reading. A pipe or a device is refused unopened, since it could block or never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError("it is not a regular file")
    return io.FileIO(path, opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0)))


def require_file(path: Path) -> None:
    """Refuse an argument that names no file."""
    name = printable(path)
    if os.path.isdir(path):
        raise UsageError(f"{name} is a folder; name the model file in it")
    if not os.path.exists(path):
        if os.path.islink(path):
            raise BadFileError(f"cannot read {name}: it is a link to a file that is missing; fetch the model again")
        raise UsageError(f"{name} does not exist; check the path")
