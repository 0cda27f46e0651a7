"""Checks a decoder's folder: tokens against the `tokenizers` library, and logits against ONNX Runtime."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx2mnn.converter.accuracy.criteria import LOGITS_DIVERGENCE, LOGITS_ERROR, LOGITS_ERROR_IN_HALVES
from onnx2mnn.converter.accuracy.metrics import measure_logits
from onnx2mnn.converter.llm.chat.template import Prefix
from onnx2mnn.converter.llm.results import LlmVerification
from onnx2mnn.converter.llm.source import ModelFolder
from onnx2mnn.converter.llm.verification import probes
from onnx2mnn.converter.llm.verification.engine import check_on_engine
from onnx2mnn.converter.llm.verification.reference import OnnxReference
from onnx2mnn.converter.llm.verification.texts import find_text_failures
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.converter.runners.real import RealEngine
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.context import Progress

_SHORT_PROMPT, _LONG_PROMPT, _STEPS, _LONGEST_PROMPT = 7, 520, 64, 4400


class ModelTraits(NamedTuple):
    """Holds what the conversion found out about a model, which decides how it is tried and judged."""

    prefix: Prefix
    quantised: bool
    in_halves: bool
    window: int
    longest: int
    layers: int


def verify_decoder(
    source: ModelFolder, providers: Providers, traits: ModelTraits, folder: Path, progress: Progress
) -> LlmVerification:
    sequences = _make_sequences(source, traits.window, traits.longest)
    progress("running the ONNX model")
    with OnnxReference(source.model, providers) as decoder:
        wanted = np.stack([row for calls in sequences for row in decoder.decode(source.sizes, calls)])

    def check(engine: RealEngine) -> LlmVerification:
        got = np.concatenate([engine.call("logits", calls) for calls in sequences])  # before any setting is changed
        return judge_logits(got, wanted, traits, list(find_text_failures(engine, source, traits.prefix)))

    progress("running the engine")
    return check_on_engine(folder, check, traits.quantised)


def judge_logits(got: Array, wanted: Array, traits: ModelTraits, failures: list[str]) -> LlmVerification:
    """Return the verdict on rows of logits, together with the `failures` that were found before."""
    quantised, most_error = traits.quantised, LOGITS_ERROR_IN_HALVES if traits.in_halves else LOGITS_ERROR
    if got.shape != wanted.shape or not np.isfinite(got).all():
        return LlmVerification((*failures, "the engine's logits are not finite, or not as many"), quantised)
    error, divergence, agreement = measure_logits(got, wanted)
    if quantised and not divergence <= LOGITS_DIVERGENCE:
        failures.append(f"the KL divergence is over {LOGITS_DIVERGENCE:g}; use --weight-bits 8, or give --inputs")
    if not quantised and not error <= most_error:
        failures.append(f"the logits are off by more than {most_error:g}")
    return LlmVerification(tuple(failures), quantised, len(got), error, divergence, agreement)


def _make_sequences(source: ModelFolder, window: int, longest: int) -> list[list[list[int]]]:
    """Return two sequences of calls, each a prompt and then a token at a time.

    The second goes past a sliding window.
    """
    ids, sequences = source.tokenizer.encode(probes.PROSE).ids, []
    long_prompt = max(_LONG_PROMPT, min(window + 8, _LONGEST_PROMPT))
    for start, prompt in (0, _SHORT_PROMPT), (_STEPS + _SHORT_PROMPT, long_prompt):
        run = np.resize(np.roll(ids, -start), min(prompt + _STEPS - 1, longest)).tolist()
        prompt = max(len(run) - _STEPS + 1, min(prompt, len(run) // 2))
        sequences.append([run[:prompt], *([token] for token in run[prompt:])])
    return sequences
