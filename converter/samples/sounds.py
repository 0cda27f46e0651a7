"""Turns a sound file into the input of a model."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from onnx2mnn.converter.accuracy.compare import is_exact
from onnx2mnn.converter.load.faults import ReadFault
from onnx2mnn.converter.samples.arrays import AGAIN, check_bytes, open_sample_file
from onnx2mnn.converter.samples.media import PreparedInput, import_library, list_fixed_sizes, make_misfit_error
from onnx2mnn.converter.samples.sizes import InputSpec
from onnx2mnn.schema.lazy import Array

_UNSTATED = 2**63 - 1
"""The length that the library gives for a FLAC that was streamed, and so states none."""
_BLOCK = 1 << 18


def read_sound(path: Path, spec: InputSpec) -> PreparedInput:
    """Give a waveform the input's channels and length. It keeps its sample rate, which no model declares."""
    soundfile, exact = import_library("soundfile", "soundfile", path), is_exact(spec.dtype)
    sizes = list_fixed_sizes(spec, [None, None])
    with open_sample_file(path, "a WAV or FLAC file") as file:
        try:
            sound = soundfile.SoundFile(file)
        except soundfile.LibsndfileError as error:
            raise ValueError(error.error_string) from None
        with sound:
            axes = _choose_axes(sizes)
            own, batch = dict(zip(axes, sizes[-len(axes) :])), [size or 1 for size in sizes[: -len(axes)]]
            length, channels = own.get("T") or sound.frames, own.get("C") or 1
            if not axes or (exact and spec.dtype != np.int16) or 1 < channels < sound.channels:
                raise make_misfit_error(path, f"a sound of the shape {[sound.frames, sound.channels]}", spec)
            frame_bytes = 4 * max(sound.channels, channels * math.prod(batch))
            check_bytes(frame_bytes * length * (length != _UNSTATED))
            wave = _read_frames(sound, length, frame_bytes)
        if not len(wave):
            raise ReadFault("it holds no sound", AGAIN)
    steps = [f"at its own {sound.samplerate} Hz"]
    if sound.channels != channels:
        wave = wave.mean(axis=1, keepdims=True).repeat(channels, axis=1)
        steps.append("mixed down to mono" if channels == 1 else "copied to both channels")
    if own["T"]:
        wave = np.pad(wave, [(0, length - len(wave)), (0, 0)])
        steps.append(f"cut, or padded with silence, to {length} samples")
    if exact:
        wave = np.rint(wave * 32768).clip(-32768, 32767).astype(np.int16)
    steps.append("as 16-bit integers" if exact else "from -1 to 1")
    steps += [f"repeated to fill the batch of {math.prod(batch)}"] * (math.prod(batch) > 1)
    wave = wave.T if axes == "CT" else wave if axes == "TC" else wave[:, 0]
    return PreparedInput(np.broadcast_to(wave, (*batch, *wave.shape)).copy(), steps)


def _read_frames(sound: Any, most: int, frame_bytes: int) -> Array:
    """Read up to `most` frames, in blocks, since the file need not say how many it has."""
    sound.seekable = lambda: False  # the library would seek after each read, which fails at the end of such a file
    blocks, count = [np.zeros((0, sound.channels), np.float32)], 0
    while count < most and len(block := sound.read(min(_BLOCK, most - count), "float32", always_2d=True)):
        check_bytes(frame_bytes * (count := count + len(block)))
        blocks.append(block)
    return np.concatenate(blocks)


def _choose_axes(sizes: list[int | None]) -> str:
    """Return the order of time and channels in the input's last axes, or nothing if it takes no waveform."""
    if not 1 <= len(sizes) <= 3 or 0 in sizes:
        return ""
    if len(sizes) > 1 and sizes[-1] in (1, 2):
        return "TC"
    if len(sizes) < 3:
        return "T"
    # A dynamic axis before a fixed one is time before features, such as those of a spectrogram.
    return "CT" if sizes[1] in (1, 2) or sizes[1:] == [None, None] else ""
