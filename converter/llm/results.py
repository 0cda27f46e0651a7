"""Defines what `convert_llm` returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from onnx2mnn.errors import printable
from onnx2mnn.transforms.ir.notes import Note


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

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def summary(self) -> str:
        logits = "logits near the model's" if self.quantised else "the model's logits"
        lines = [f"PASS: the engine gives the tokenizer's ids and {logits}" if self.ok else "FAIL"]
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
