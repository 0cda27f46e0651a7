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

    @property
    def old_runtime(self) -> bool:
        """Whether the file is for a runtime before 3.6. All of those get the compositions that 3.0 needs."""
        return self.target_version is not None and release_of(self.target_version) < (3, 6)


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))
