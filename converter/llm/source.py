"""Reads a model's folder, as Hugging Face lays it out."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from onnx2mnn.errors import BadFileError, printable
from onnx2mnn.option import need
from onnx2mnn.transforms.llm.decoder import ConfiguredSizes

_MODELS = "model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx"
_NEEDED = "tokenizer.json", "tokenizer_config.json", "config.json"


@dataclass(frozen=True)
class ModelFolder:
    model: Path
    tokenizer: Tokenizer
    config: dict[str, Any]
    generation: dict[str, Any]
    special_tokens: dict[str, str]
    """By the names that a chat template knows them by, such as `bos_token`."""
    template: str | None

    @property
    def sizes(self) -> ConfiguredSizes:
        def size(*names: str) -> int | None:
            return next((n for name in names if type(n := self.config.get(name)) is int and n > 0), None)

        heads, hidden = size("num_attention_heads", "n_head", "n_heads"), size("hidden_size", "n_embd", "d_model")
        return ConfiguredSizes(
            context=size("max_position_embeddings", "n_positions", "max_seq_len"),
            vocabulary=size("vocab_size"),
            cache_heads=size("num_key_value_heads") or heads,
            head_width=size("head_dim") or (hidden // heads if hidden and heads else None),
        )

    @property
    def stop_ids(self) -> list[int]:
        """Every id that one of the files names as the end of a text."""
        named = [self.tokenizer.token_to_id(self.special_tokens.get("eos_token", ""))]
        for config in self.generation, self.config:
            named += ids if isinstance(ids := config.get("eos_token_id"), list) else [ids]
        return list(dict.fromkeys(token for token in named if type(token) is int and 0 <= token < 1 << 31))


def read_source(path: Path) -> ModelFolder:
    """Read a language model's settings, tokenizer and chat template.

    `path` is the folder, or one of the ONNX files in it or in its `onnx/`.
    """
    if not path.exists():
        raise BadFileError(printable(f"{path} does not exist; give the folder that the model was downloaded to"))
    folder = path if path.is_dir() else path.parent
    if folder.absolute().name == "onnx" and not (folder / _NEEDED[0]).exists():
        folder = folder.absolute().parent
    if missing := [name for name in _NEEDED if not (folder / name).is_file()]:
        remedy = "copy it from the model's repository" if len(missing) == 1 else "copy them from the model's repository"
        raise BadFileError(printable(f"{folder} has no {' and no '.join(missing)}; {remedy}"))
    config, settings = _read_json(folder / "config.json"), _read_json(folder / "tokenizer_config.json")
    named = _read_json(folder / "special_tokens_map.json") | {name: item for name, item in settings.items() if item}
    tokens = {name: item.get("content") if isinstance(item, dict) else item for name, item in named.items()}
    return ModelFolder(
        _find_model(path) if path.is_dir() else path,
        _read_tokenizer(folder / "tokenizer.json"),
        config | text_config if isinstance(text_config := config.get("text_config"), dict) else config,
        _read_json(folder / "generation_config.json"),
        {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)},
        _read_template(folder, settings),
    )


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadFileError(printable(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8")) from None
    except OSError as error:
        raise BadFileError(printable(f"cannot read {path}: {error.strerror}")) from None


def _find_model(folder: Path) -> Path:
    found = sorted(path for place in (folder, folder / "onnx") for path in place.glob("*.[oO][nN][nN][xX]"))
    found = [path for path in found if not path.name.startswith(".")]
    usual = [path for name in _MODELS for path in found if path.name.lower() == name]
    if not found:
        remedy = "export one with its cache: optimum-cli export onnx --task text-generation-with-past"
        raise BadFileError(printable(f"{folder} has no model.onnx, nor has its onnx/; {remedy}"))
    need(usual or len(found) == 1, f"{folder} holds several models; name one of {', '.join(map(str, found))}")
    return (usual or found)[0]


def _read_json(path: Path) -> dict[str, Any]:
    """Return the object in a file, or an empty one if there is no file."""
    try:
        document = json.loads(read_text(path)) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise BadFileError(printable(f"{path} is not JSON ({error}); download it again")) from None
    if not isinstance(document, dict):
        raise BadFileError(printable(f"{path} does not hold a JSON object; download it again"))
    return document


def _read_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises no class of its own
        raise BadFileError(printable(f"{path} is not a tokenizer ({error}); download it again")) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _read_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    template = settings.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        named = {item.get("name"): item.get("template") for item in template if isinstance(item, dict)}
        template = named.get("default", template)
    if template is not None and not isinstance(template, str):
        raise BadFileError(printable(f"the chat_template in {folder} is not text, nor a list with one named 'default'"))
    return template
