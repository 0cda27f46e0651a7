"""Checking a folder on the real engine: tokens against the `tokenizers` library, and logits against ONNX Runtime."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx2mnn import onnx_library
from onnx2mnn.converter.io.child import Child, ChildFailure, command_for
from onnx2mnn.converter.llm import probes
from onnx2mnn.converter.llm.chat import reference
from onnx2mnn.converter.llm.chat.template import Prefix
from onnx2mnn.converter.llm.folder import CONFIG
from onnx2mnn.converter.llm.results import LlmVerification
from onnx2mnn.converter.llm.source import Source
from onnx2mnn.converter.load import load
from onnx2mnn.converter.runners.real import ENGINES
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.frontend.interface import declared_shape

MOST_ERROR = 0.01
"""For the logits of a folder that is not quantised. Embeddings in 16 bits move them by up to 0.003."""
MOST_ERROR_IN_HALVES = 0.05
"""The same, if the ONNX model computes in 16-bit floats. ONNX Runtime's own logits are then off by 0.01 or more."""
MOST_DIVERGENCE = 1.0
"""For a quantised folder, in nats. Beyond it, a model no longer writes what the original would."""

_SECONDS = 3600
_SHORT_PROMPT, _LONG_PROMPT, _STEPS, _LONGEST_PROMPT = 7, 520, 64, 4400  # the long one takes two chunks


class Traits(NamedTuple):
    """What the conversion found out about a model, which decides how it is tried and judged."""

    prefix: Prefix
    quantised: bool
    in_halves: bool
    window: int
    longest: int


def require_engines() -> None:
    for package in "MNN", "onnxruntime":
        if not importlib.util.find_spec(package):
            raise CannotVerifyError(f"{package} is not installed; get it with: pip install {package}")


def verify_folder(source: Source, folder: Path, traits: Traits, progress: Callable[[str], None]) -> LlmVerification:
    quantised, most_error = traits.quantised, MOST_ERROR_IN_HALVES if traits.in_halves else MOST_ERROR
    sequences = _sequences(source, traits.window, traits.longest)
    progress("running the ONNX model")
    wanted = reference_logits(source, sequences)
    progress("running the engine")
    server = command_for(Path(__file__).with_name("engines.py"), "LlmEngine")
    with tempfile.TemporaryFile() as log, closing(_Served(server, log)) as engine:
        try:
            engine("load", str((folder / CONFIG).absolute()))
            failures = list(_text_failures(engine, source, traits.prefix))
            got = np.concatenate([engine("logits", calls) for calls in sequences])
        except ChildFailure as failure:
            return LlmVerification((f"the engine failed: {failure}",), quantised)
    if got.shape != wanted.shape or not np.isfinite(got).all():
        return LlmVerification((*failures, "the engine's logits are not finite, or not as many"), quantised)
    error, divergence, agreement = measures(got, wanted)
    if quantised and not divergence <= MOST_DIVERGENCE:
        failures.append(f"the KL divergence is over {MOST_DIVERGENCE:g}; use --weight-bits 8, or give --inputs")
    if not quantised and not error <= most_error:
        failures.append(f"the logits are off by more than {most_error:g}")
    return LlmVerification(tuple(failures), quantised, len(got), error, divergence, agreement)


def measures(got: Array, wanted: Array) -> tuple[float, float, float]:
    """For rows of logits: the worst relative error about their means, the mean KL divergence, and top-1 agreement."""
    errors, divergences = [], []
    for rows in zip(got, wanted):
        ours, theirs = (row - row.mean(dtype=np.float64) for row in rows)
        errors.append(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
        ours, theirs = (row - np.logaddexp.reduce(row) for row in (ours, theirs))
        divergences.append(max(np.exp(theirs) @ (theirs - ours), 0))
    return float(np.max(errors)), float(np.mean(divergences)), float(np.mean(got.argmax(1) == wanted.argmax(1)))


class _Served:
    """Calls the methods of an object in a child process."""

    def __init__(self, command: list[str], log: Any) -> None:
        self._child = Child(command, log=log)
        self.close = self._child.stop

    def __call__(self, method: str, *arguments: object) -> Any:
        if not self._child.is_running:
            self._child.start()
        return self._child.call(method, *arguments, timeout=_SECONDS)


def _sequences(source: Source, window: int, longest: int) -> list[list[list[int]]]:
    """Two runs of calls: a prompt, and then a token at a time. The second goes past a sliding window."""
    ids, sequences = source.tokenizer.encode(probes.PROSE).ids, []
    for start, prompt in (
        (0, _SHORT_PROMPT),
        (_STEPS + _SHORT_PROMPT, max(_LONG_PROMPT, min(window + 8, _LONGEST_PROMPT))),
    ):
        run = np.resize(np.roll(ids, -start), min(prompt + _STEPS - 1, longest)).tolist()
        prompt = max(len(run) - _STEPS + 1, min(prompt, len(run) // 2))
        sequences.append([run[:prompt], *([token] for token in run[prompt:])])
    return sequences


def _text_failures(engine: _Served, source: Source, prefix: Prefix) -> Iterator[str]:
    tokenizer = source.tokenizer
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()][:32]
    texts = [*probes.TEXTS, probes.PROSE, *(f"{token}a {token} b{token}{token}\n" for token in added)]
    for text, got in zip(texts, engine("encode", texts)):
        if got != (ids := tokenizer.encode(text).ids):
            yield f"the tokens of {text[:60]!r} are {got[:20]}, and should be {ids[:20]}"
    ids = tokenizer.encode(probes.PROSE, add_special_tokens=False).ids
    got, wanted = "".join(engine("decode", ids)), tokenizer.decode(ids, skip_special_tokens=False)
    if tokenizer.decoder and got.lstrip(" ") != wanted.lstrip(" "):
        yield f"a text is decoded as {got[:60]!r}, and should be {wanted[:60]!r}"
    for chat, prompt in reference.renderings(source.template, source.special_tokens) if source.template else ():
        (got,) = engine("prompts", [chat])
        if got != prefix.taken_from(prompt):
            yield f"the chat template gives {got!r}, and should give {prefix.taken_from(prompt)!r}"
            continue
        ids = tokenizer.encode(prompt, add_special_tokens=False).ids
        if prompt.startswith(prefix.text) and engine("encode", [got]) != [ids]:
            yield f"the tokens of the prompt {prompt!r} differ"


def reference_logits(source: Source, sequences: list[list[list[int]]]) -> Array:
    with load(source.model) as model:
        graph, sizes = model.proto.graph, source.sizes
        given = {tensor.name for tensor in graph.initializer}
        inputs = {
            info.name: (onnx_library.numpy_type(info.type.tensor_type.elem_type), declared_shape(info) or [])
            for info in graph.input
            if info.name not in given
        }
        outputs = [info.name for info in graph.output]
    usual = 1, sizes.cache_heads or 1, 0, sizes.head_width or 1
    empty = {
        name: np.zeros([own if isinstance(own, int) else size for own, size in zip(shape, usual)], dtype)
        for name, (dtype, shape) in inputs.items()
        if len(shape) == 4
    }
    presents, rows = _presents(list(empty), outputs), []
    with tempfile.TemporaryFile() as log, closing(_Served(command_for(ENGINES, "OnnxRuntime"), log)) as runtime:
        try:
            runtime("load", str(source.model), {})
            for calls in sequences:
                cache, seen = empty, 0
                for ids in calls:
                    feeds = {
                        name: _feed(name, ids, seen, len(shape)).astype(dtype)
                        for name, (dtype, shape) in inputs.items()
                    }
                    logits, *kept = runtime("run", feeds | cache, ["logits", *presents])
                    rows.append(logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32))
                    cache, seen = dict(zip(empty, kept)), seen + len(ids)
        except ChildFailure as failure:
            raise CannotVerifyError(f"ONNX Runtime cannot run {source.model}: {failure}") from None
    return np.stack(rows)


def _presents(caches: list[str], outputs: list[str]) -> list[str]:
    """The output that goes back into each cache: by Hugging Face's names, or else in order."""
    named = [name.replace("past_key_values", "present").replace("past", "present") for name in caches]
    return named if set(named) <= set(outputs) else [name for name in outputs if name != "logits"][: len(caches)]


def _feed(name: str, ids: list[int], seen: int, rank: int) -> Array:
    positions = np.arange(seen, seen + len(ids))
    known = {"input_ids": [ids], "attention_mask": [[1] * (seen + len(ids))], "position_ids": [positions]}
    return np.array({**known, "cache_position": positions}.get(name, np.full([1] * rank, name == "use_cache_branch")))
