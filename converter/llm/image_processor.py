"""Reads how a vision-language model prepares a picture, and which tokens stand for it in a prompt."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from onnx2mnn.converter.llm.settings import Settings, read_settings
from onnx2mnn.converter.llm.source import ModelFolder
from onnx2mnn.errors import BadFileError, Problem, RefusedError, printable
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.llm.vision_interfaces import OTHER_ENCODER

_TOKENS = "<fake_token_around_image>", "<global-img>", "<image>"


class ImageProcessor(NamedTuple):
    """A picture becomes a tile of `size` pixels a side, with the values `(pixel - mean) * norm`.

    In a prompt it is the token `around`, the token `whole`, a run of the token `pad`, and `around` again.
    """

    size: int
    largest: int
    """The most pixels a side of a picture that is cut into tiles."""
    mean: list[float]
    norm: list[float]
    around: int
    whole: int
    pad: int

    def describe_to_engine(self) -> dict[str, Any]:
        sizes = {"image_size": self.size, "image_size_unit": self.size, "image_max_size": self.largest}
        tokens = {"vision_start": self.around, "vision_end": self.around, "global_image": self.whole}
        return {
            "is_visual": True,
            **sizes,
            "image_mean": self.mean,
            "image_norm": self.norm,
            **tokens,
            "image_pad": self.pad,
        }

    def normalize(self, picture: Array) -> Array:
        """Return the encoder's input, [1, 3, size, size], for RGB bytes [size, size, 3]."""
        return np.asarray((picture - np.array(self.mean)) * self.norm, np.float32).transpose(2, 0, 1)[None]

    def draw_picture(self) -> Array:
        """Return a picture with gradients, sharp edges, black, white and noise."""
        y, x = np.mgrid[: self.size, : self.size] / self.size
        picture = np.stack([x, y, 0.5 + np.sin(40 * x * y) / 2], 2)
        picture[np.hypot(x - 0.3, y - 0.6) < 0.2], picture[(x > 0.7) & (y < 0.3)] = 1, 0
        noise = np.random.default_rng(0).normal(0, 0.1, picture.shape) * (y > 0.8)[..., None]
        return np.asarray(np.clip(picture + noise, 0, 1) * 255, np.uint8)


def read_image_processor(source: ModelFolder) -> ImageProcessor:
    own = read_settings(path := source.folder / "preprocessor_config.json")
    settings = own.over(read_settings(source.folder / "processor_config.json").section("image_processor"))
    if not settings.items:
        raise BadFileError(printable(f"{path} does not exist; copy it from the model's repository"))
    ids = [token for token in map(source.tokenizer.token_to_id, _TOKENS) if token is not None]
    size = settings.section("max_image_size").size("longest_edge")
    if len(ids) < len(_TOKENS) or not size:
        kind = source.config.text("model_type") or settings.text("image_processor_type") or "this"
        cause = (
            f"a vision model of the kind '{kind}' is not converted, but only one that shows pictures as SmolVLM does"
        )
        raise RefusedError(printable(source.model), [Problem("limit", cause, OTHER_ENCODER)])
    factor = (settings.number("rescale_factor") or 1 / 255) if settings.flag("do_rescale", True) else 1
    mean, deviation = np.zeros(3), np.ones(3)
    if settings.flag("do_normalize", True):
        mean, deviation = _read_channels(settings, "image_mean"), _read_channels(settings, "image_std")
    if not deviation.all():
        settings.refuse("image_std", "other than 0")
    largest = max((settings.section("size").size("longest_edge") or size) // size, 1) * size
    return ImageProcessor(size, largest, (mean / factor).tolist(), (factor / deviation).tolist(), *ids)


def _read_channels(settings: Settings, name: str) -> Array:
    if len(numbers := settings.numbers(name) or [0.5]) not in (1, 3):
        settings.refuse(name, "one number or three")
    return np.broadcast_to(numbers, 3)
