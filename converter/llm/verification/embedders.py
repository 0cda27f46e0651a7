"""Checks an embedding model's folder: its vectors against those of the `tokenizers` library and ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from onnx2mnn.converter.accuracy.criteria import VECTOR_ERROR, VECTOR_ERROR_QUANTISED
from onnx2mnn.converter.llm.results import LlmVerification
from onnx2mnn.converter.llm.sentence_modules import SentenceModules
from onnx2mnn.converter.llm.source import ModelFolder
from onnx2mnn.converter.llm.verification import probes
from onnx2mnn.converter.llm.verification.engine import check_on_engine
from onnx2mnn.converter.llm.verification.reference import OnnxReference
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.converter.runners.real import RealEngine
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.context import Progress
from onnx2mnn.transforms.llm.embedder_interface import STATES, VECTOR
from onnx2mnn.transforms.llm.pooling import Pooling

_TEXTS = *probes.TEXTS, probes.PROSE, probes.PROSE * 2
"""The last is longer than most models take."""


def verify_embedder(
    source: ModelFolder,
    providers: Providers,
    modules: SentenceModules,
    quantised: bool,
    folder: Path,
    progress: Progress,
) -> LlmVerification:
    progress("running the ONNX model")
    tokenizer = Tokenizer.from_str(source.tokenizer.to_str())
    tokenizer.enable_truncation(modules.longest)
    whole = {text: (modules.prompt + text).lower() if modules.lowers else modules.prompt + text for text in _TEXTS}
    tokens = {text: ids for text in _TEXTS if (ids := tokenizer.encode(whole[text]).ids)}
    with OnnxReference(source.model, providers) as model:
        name = next(name for name in (STATES if modules.pooling.modes else [VECTOR]) if name in model.outputs)
        feeds = (model.make_feeds(ids) | model.make_empty_cache(source.sizes) for ids in tokens.values())
        wanted = np.stack([_pool(model.run(each, [name])[0][0].astype(np.float64), modules.pooling) for each in feeds])

    def check(engine: RealEngine) -> LlmVerification:
        got = engine.call("vectors", list(tokens))
        if got.shape != wanted.shape or not np.isfinite(got).all():
            return LlmVerification(("the engine's vectors are not finite, or of another size",), quantised)
        errors = np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
        most = VECTOR_ERROR_QUANTISED if quantised else VECTOR_ERROR
        misses = [(text, error) for text, error in zip(tokens, errors) if not error <= most]
        failures = tuple(f"the vector of {text[:60]!r} is off by {error:.2g}" for text, error in misses)
        return LlmVerification(failures, quantised, error=float(errors.max()), texts=len(got))

    progress("running the engine")
    return check_on_engine(folder, check, quantised, is_embedder=True)


def _pool(states: Array, pooling: Pooling) -> Array:
    ways: dict[str, Callable[[], Array]] = {
        "cls": lambda: states[0],
        "max": lambda: states.max(0),
        "mean": lambda: states.mean(0),
        "mean_sqrt_len_tokens": lambda: states.sum(0) / len(states) ** 0.5,
        "weightedmean": lambda: np.average(states, 0, np.arange(len(states)) + 1),
        "lasttoken": lambda: states[-1],
    }
    vector = np.concatenate([ways[mode]() for mode in pooling.modes]) if pooling.modes else states
    return np.asarray(vector / np.linalg.norm(vector) if pooling.normalizes else vector)[: pooling.size]
