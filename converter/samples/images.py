"""Turns an image file into the input of a model."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onnx2mnn import limits
from onnx2mnn.converter.accuracy.compare import is_exact
from onnx2mnn.converter.load.faults import ReadFault, blame_file
from onnx2mnn.converter.samples.arrays import check_bytes, open_sample_file
from onnx2mnn.converter.samples.media import PreparedInput, import_library, list_fixed_sizes, make_misfit_error
from onnx2mnn.converter.samples.settings import SampleSettings
from onnx2mnn.converter.samples.sizes import InputSpec
from onnx2mnn.errors import UsageError, printable
from onnx2mnn.schema.lazy import Array

OWN_SIZE = "each at its own size"

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")  # of the others, some start a program
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_QUIET = threading.Lock()
"""Is held while Pillow's warnings are off. Two threads in `catch_warnings` could leave them off for good."""
_BITS, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # two tags of TIFF, and a value of the second
_BILINEAR = 2  # Pillow's number for the filter


def read_image(path: Path, spec: InputSpec, settings: SampleSettings) -> PreparedInput:
    """Turn an image upright, give it the input's channels, size and layout, and normalise it."""
    if spec.pixels:  # the file does the rest
        order: Any = "bgr" if spec.pixels.startswith("bgr") else "rgb"
        settings = SampleSettings(image_size=settings.image_size, image_layout="nhwc", channel_order=order)
    image, nhwc = _decode(path), settings.image_layout == "nhwc"
    sizes = list_fixed_sizes(spec, [None, None, None, 3] if nhwc else [None, 3, None, None])
    found = f"an image of the shape {[image.height, image.width, len(image.getbands())]}"
    if not (axes := choose_image_axes(spec, sizes, settings.image_layout)):
        raise make_misfit_error(path, found, spec)
    own = dict(zip(axes, sizes[-len(axes) :]))
    if any(own[axis] not in (None, size) for axis, size in zip("HW", _expand_option(settings.image_size, 2))):
        raise make_misfit_error(
            path, f"the image_size {settings.image_size}", spec, "leave it out, or make the two agree"
        )
    height, width, resizing = _choose_size(image, *(_expand_option(settings.image_size, 2) or (own["H"], own["W"])))
    channels, batch = own.get("C", 1) or 3, [size or 1 for size in sizes[: -len(axes)]]
    with blame_file(str(path)):
        check_bytes(4 * math.prod(batch) * channels * height * width)
    pixels, colours = _read_pixels(image, channels, height, width), _MODES[channels]
    if settings.channel_order == "bgr" and channels > 1:
        pixels, colours = pixels[..., [2, 1, 0, 3][:channels]], colours.replace("RGB", "BGR")
    pixels, formula = _normalise(pixels, spec, settings)
    pixels = pixels.transpose(2, 0, 1) if axes == "CHW" else pixels if axes == "HWC" else pixels[..., 0]
    steps = [resizing, "grey" if channels == 1 else colours, formula, "N" * len(batch) + axes]
    steps += [f"repeated to fill the batch of {math.prod(batch)}"] * (math.prod(batch) > 1)
    return PreparedInput(np.broadcast_to(pixels, (*batch, *pixels.shape)).copy(), steps)


def _decode(path: Path) -> Any:
    pillow, operations = import_library("PIL.Image", "pillow", path), import_library("PIL.ImageOps", "pillow", path)
    too_large = ReadFault(f"it has more than {limits.MAX_IMAGE_PIXELS:,} pixels, which is the limit", "scale it down")
    with open_sample_file(path, "an image") as file, _QUIET, warnings.catch_warnings(action="ignore"):
        try:
            image = pillow.open(file, formats=_FORMATS)
            if image.width * image.height > limits.MAX_IMAGE_PIXELS:
                raise too_large
            image.load()
            with suppress(Exception):  # it turns the image first, and then may fail to rewrite a mistyped tag
                operations.exif_transpose(image, in_place=True)
            if image.mode[0] in "IF":
                return pillow.fromarray(_scale_deep_grey(image))
            if image.mode in ("1", "L", "RGB", "RGBA"):
                return image
            return image.convert("RGBA" if image.has_transparency_data else "RGB")
        except pillow.DecompressionBombError:
            raise too_large from None
        except pillow.UnidentifiedImageError:
            file.seek(4)
            if file.read(4) == b"ftyp":
                raise ReadFault("it is a HEIC or AVIF image, which is not read", "save it as JPEG or PNG") from None
            raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
        except (ReadFault, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise errors of many classes
            raise ValueError(error) from None


def _scale_deep_grey(image: Any) -> Array:
    """Return the floats from 0 to 255 for a grey image of more than 8 bits, or refuse one whose white is not known."""
    tags, grey = getattr(image, "tag_v2", {}), np.asarray(image, np.float32)
    remedy = "scale it yourself, in an .npz or in a function that is given as FILE.py:FUNCTION"
    if image.mode == "I" and tags:
        raise ReadFault("it is a TIFF of signed or 32-bit integers, which does not say what is white", remedy)
    if image.mode == "F" and not (grey.min() >= 0 and grey.max() <= 1):
        raise ReadFault("it is an image of floats that are not all from 0 to 1", remedy)
    grey = grey * np.float32(255 if image.mode == "F" else 255 / (2 ** tags.get(_BITS, [16])[0] - 1))
    return 255 - grey if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else grey


def choose_image_axes(spec: InputSpec, sizes: Sequence[int | None], layout: str | None) -> str:
    """Return the order of the input's last axes, or nothing if it cannot take an image. The axes before are a batch."""
    if len(sizes) < 2 or spec.dtype.kind == "b" or 0 in sizes:
        return ""
    if len(sizes) == 2:
        return "HW" if all(size and size > 1 for size in sizes) else ""
    channels = {"CHW": sizes[-3], "HWC": sizes[-1]}
    if layout:
        axes = layout[1:].upper()
        return axes if channels[axes] in (*_MODES, None) else ""
    if fixed := [axes for axes, size in channels.items() if size in _MODES]:
        return min(fixed, key=lambda axes: channels[axes] != 3)
    if len(sizes) == 3:
        return "HW"
    if "chan" in (last := str((spec.dims or "?")[-1]).lower()) or last == "c":
        return "HWC" if channels["HWC"] is None else ""
    return next((axes for axes, size in channels.items() if size is None), "")


def _choose_size(image: Any, height: int | None, width: int | None) -> tuple[int, int, str]:
    """Return the height and the width to resize to, and that in words. A side that is free keeps the aspect ratio."""
    if height and width:
        return height, width, f"resized to {height} by {width} (bilinear)"
    if height:
        return height, max(1, round(image.width * height / image.height)), f"resized to {height} high (bilinear)"
    if width:
        return max(1, round(image.height * width / image.width)), width, f"resized to {width} wide (bilinear)"
    return image.height, image.width, OWN_SIZE


def _read_pixels(image: Any, channels: int, height: int, width: int) -> Array:
    """Return the values from 0 to 255, as height, width and channels.

    Alpha is a channel like any other, or is dropped.
    """
    if image.mode == "F":  # Pillow would round these to 8 bits
        grey = np.asarray(image.resize((width, height), _BILINEAR))
        return np.stack([grey, grey, grey, np.full_like(grey, 255)][:channels], -1)
    bands = image.convert(_MODES[channels]).split()
    return np.stack([np.asarray(band.resize((width, height), _BILINEAR), np.float32) for band in bands], -1)


def choose_normalisation(
    spec: InputSpec, channels: int, settings: SampleSettings
) -> tuple[float, list[float], list[float]]:
    """Return the scale, the means and the deviations that turn pixels into the values of an input."""
    exact = is_exact(spec.dtype)
    mean, deviation = _expand_option(settings.image_mean, 1) or [0], _expand_option(settings.image_std, 1) or [1]
    for name, values in ("image_mean", mean), ("image_std", deviation):
        if len(values) not in (1, channels):
            cause = f"{name} has {len(values)} values, and input '{spec.name}' takes images of {channels}"
            raise UsageError(printable(f"{cause} channel{'s' * (channels > 1)}; give one value, or one for each"))
        if not (exact or settings.image_scale) and max(values) > 2:
            cause = f"{name} seems meant for pixels from 0 to 255, but by default they are first scaled to 1"
            raise UsageError(f"{cause}; give --image-scale 1, or divide {name} by 255")
    return settings.image_scale or (1 if exact else 1 / 255), mean, deviation


def _normalise(pixels: Array, spec: InputSpec, settings: SampleSettings) -> tuple[Array, str]:
    scale, mean, deviation = choose_normalisation(spec, pixels.shape[-1], settings)
    with np.errstate(all="ignore"):
        pixels = (pixels * np.float32(scale) - np.array(mean, np.float32)) / np.array(deviation, np.float32)
        pixels = np.rint(pixels).astype(np.int64) if is_exact(spec.dtype) else pixels
    formula = "pixel" + ("" if scale == 1 else " / 255" if scale == 1 / 255 else f" * {scale:g}")
    if settings.image_mean or settings.image_std:
        formula = f"({formula} - {_format_numbers(mean)}) / {_format_numbers(deviation)}"
    return pixels, formula


def _expand_option(given: Any, count: int) -> list[Any]:
    """Return an option's numbers, of which a single one stands for `count`."""
    return list(given or ()) * (count if len(given or ()) == 1 else 1)


def _format_numbers(values: Sequence[float]) -> str:
    return f"{values[0]:g}" if len(values) == 1 else f"[{', '.join(f'{value:g}' for value in values)}]"
