"""Reads the settings of an embedding model, as sentence-transformers lays them out."""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import NamedTuple

from onnx2mnn.converter.llm.settings import Settings, read_json, read_settings
from onnx2mnn.converter.llm.source import ModelFolder
from onnx2mnn.errors import BadFileError, printable
from onnx2mnn.transforms.llm.pooling import MODES, Pooling

MODULES = "modules.json"

_FLAGS = dict(zip(MODES, ("cls_token", "max_tokens", "mean_tokens", MODES[3], "weightedmean_tokens", "lasttoken")))
"""For each way of pooling, what follows `pooling_mode_` in the name of its flag."""
_LONGEST = 1 << 20


class SentenceModules(NamedTuple):
    """Says what sentence-transformers does before and after the ONNX model."""

    pooling: Pooling
    others: str
    """What it does besides, which only an output of the model can then give."""
    longest: int
    prompt: str
    """What is put before every text."""
    lowers: bool


def read_sentence_modules(source: ModelFolder) -> SentenceModules:
    path = source.folder / MODULES
    listed = read_json(path)
    if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
        raise BadFileError(printable(f"{path} does not hold a list of modules; download it again"))
    modules = [Settings(path, item) for item in listed]
    kinds = [(module.text("type") or "").rpartition(".")[2] for module in modules]
    general = read_settings(source.folder / "config_sentence_transformers.json")
    encoder = read_settings(source.folder / "sentence_bert_config.json")
    prompt = general.section("prompts").text(general.text("default_prompt_name") or "") or ""
    modes, others = tuple[str, ...](), f"the modules {', '.join(kinds)}"
    if kinds in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        settings = _read_module_settings(source, modules[1])
        if prompt and not settings.flag("include_prompt", True):
            settings.refuse("include_prompt", "true, unless config_sentence_transformers.json has no default prompt")
        modes, others = _read_modes(settings), ""
    limits = source.sizes.context, source.tokenizer_config.size("model_max_length"), _LONGEST
    longest = encoder.size("max_seq_length") or min(filter(None, limits))
    pooling = Pooling(modes, bool(modes) and "Normalize" in kinds, general.size("truncate_dim"))
    return SentenceModules(pooling, others, min(longest, _LONGEST), prompt, encoder.flag("do_lower_case"))


def _read_module_settings(source: ModelFolder, module: Settings) -> Settings:
    name = module.text("path") or ""
    if name != PurePosixPath(name).name or name == ".." or "\\" in name or ":" in name:
        module.refuse("path", "the name of a folder beside it")
    if not (path := source.folder / name / "config.json").is_file():
        raise BadFileError(printable(f"{path} does not exist; copy it from the model's repository"))
    return read_settings(path)


def _read_modes(settings: Settings) -> tuple[str, ...]:
    named = settings.items.get("pooling_mode")
    flagged = [mode for mode, flag in _FLAGS.items() if settings.flag(f"pooling_mode_{flag}", mode == "mean")]
    modes = flagged if named is None else named if isinstance(named, list) else [named]
    if not modes or any(mode not in MODES for mode in modes):
        settings.refuse("pooling_mode", f"one or more of {', '.join(MODES)}")
    return tuple(modes)
