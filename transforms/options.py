"""The options that decide what a conversion writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple


class Options(NamedTuple):
    """Each field is a keyword of `onnx2mnn.convert` and a flag of `onnx2mnn convert`; `docs/converting.md` has them."""

    input_shapes: Mapping[str, Sequence[int]] | None = None
    outputs: Sequence[str] | None = None
    random: Literal["native", "seed-input"] = "native"
    fast_math: bool = False
    fp16: bool = False
    weight_bits: int | None = None
    weight_block: int | None = None
    external_weights: bool = False
    target_version: str | None = None
    biz_code: str | None = None
