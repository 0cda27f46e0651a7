"""Defines what `convert_llm` returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from onnx2mnn.errors import printable
from onnx2mnn.transforms.ir.notes import Note

Kind: TypeAlias = Literal["decoder", "embedder", "vision"]


@dataclass(frozen=True)
class LlmVerification:
    """Says how the real engine ran a language model's folder.

    The figures are over `positions` rows of logits, and None if it gave none.
    """

    failures: tuple[str, ...]
    quantised: bool
    positions: int = 0
    error: float | None = None
    """The worst L2 norm of a row's difference from ONNX's, over that of ONNX's, each about its mean."""
    kl_divergence: float | None = None
    """The mean divergence from ONNX's distribution of the next token, in nats."""
    top1_agreement: float | None = None
    """The share of positions at which both favour the same token."""
    texts: int = 0
    """For an embedding model: how many texts were tried. `error` is then the worst relative L2 error of a vector."""

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def summary(self) -> str:
        logits = "logits near the model's" if self.quantised else "the model's logits"
        gives = logits.replace("logits", "vectors") if self.texts else f"the tokenizer's ids and {logits}"
        lines = [f"PASS: the engine gives {gives}" if self.ok else "FAIL"]
        if self.texts:
            lines.append(f"  {self.texts} texts: within {self.error:.1e}")
        if self.positions:
            figures = f"KL divergence {self.kl_divergence:.3g}, top-1 agreement {self.top1_agreement:.1%}"
            lines.append(f"  {self.positions} positions: {figures if self.quantised else f'within {self.error:.1e}'}")
        return "\n".join(map(printable, [*lines, *(f"  {failure}" for failure in self.failures)]))


@dataclass(frozen=True)
class LlmConversion:
    """Describes a language model's folder that has been written. `bytes` is the size of its `files`."""

    path: Path
    files: tuple[Path, ...]
    notes: tuple[Note, ...]
    layers: int
    source_bytes: int
    bytes: int
    verification: LlmVerification | None = None
    kind: Kind = "decoder"
    oldest_runtime: str = ""
    """The oldest release of MNN that loads it."""
    precision: str = ""
    """Its setting of that name: "low" if the model holds in half precision, and otherwise "high"."""
