"""Reads a model's folder, as Hugging Face or onnxruntime-genai lays it out."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from onnx2mnn.converter.llm.chat.reference import ChatTemplate
from onnx2mnn.converter.llm.settings import Settings, read_settings, read_text
from onnx2mnn.errors import BadFileError, printable
from onnx2mnn.option import need
from onnx2mnn.transforms.llm.decoder import ConfiguredSizes

_MODELS = "model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx"
_GENAI = "genai_config.json"
_NEEDED = "tokenizer.json", "tokenizer_config.json", "config.json"


@dataclass(frozen=True)
class ModelFolder:
    folder: Path
    model: Path
    tokenizer: Tokenizer
    sizes: ConfiguredSizes
    generation: Settings
    stop_ids: list[int]
    """Every id that one of the files names as the end of a text."""
    special_tokens: dict[str, str]
    """By the names that a chat template knows them by, such as `bos_token`."""
    template: str | None
    config: Settings
    tokenizer_config: Settings

    def try_template(self) -> ChatTemplate | None:
        """Return the chat template, if there is one that compiles."""
        with suppress(Exception):  # the conversion of the template says what is wrong with it
            return ChatTemplate(self.template, self.special_tokens) if self.template and self.template.strip() else None
        return None


def read_source(path: Path) -> ModelFolder:
    """Read a language model's settings, tokenizer and chat template.

    `path` is the folder, or one of the ONNX files in it or in its `onnx/`.
    """
    if not path.exists():
        raise BadFileError(printable(f"{path} does not exist; give the folder that the model was downloaded to"))
    folder = path if path.is_dir() else path.parent
    if folder.absolute().name == "onnx" and not (folder / _NEEDED[0]).exists():
        folder = folder.absolute().parent
    needed = _NEEDED[:2] if (folder / _GENAI).is_file() else _NEEDED
    if missing := [name for name in needed if not (folder / name).is_file()]:
        remedy = "copy it from the model's repository" if len(missing) == 1 else "copy them from the model's repository"
        raise BadFileError(printable(f"{folder} has no {' and no '.join(missing)}; {remedy}"))
    whole, genai, settings = (read_settings(folder / name) for name in ("config.json", _GENAI, _NEEDED[1]))
    config, built = whole.section("text_config").over(whole), genai.section("model")
    generation = read_settings(folder / "generation_config.json")
    tokenizer, tokens = _read_tokenizer(folder / "tokenizer.json"), _read_special_tokens(folder, settings)
    stops = [tokenizer.token_to_id(tokens.get("eos_token", ""))]
    stops += [token for each in (generation, config, built) for token in each.integers("eos_token_id")]
    sizes = zip(_read_sizes(config), _read_sizes(built.section("decoder").over(built)))
    return ModelFolder(
        folder,
        _find_model(path, built.section("decoder").text("filename")) if path.is_dir() else path,
        tokenizer,
        ConfiguredSizes(*(first or second for first, second in sizes)),
        generation if generation.items else genai.section("search"),
        list(dict.fromkeys(token for token in stops if token is not None and 0 <= token < 1 << 31)),
        tokens,
        _read_template(folder, settings),
        whole,
        settings,
    )


def find_part(source: ModelFolder, name: str) -> Path | None:
    """Find another ONNX file of a model in parts. Of several variants, that of the decoder's kind comes first."""
    variant = source.model.name.removeprefix("decoder_model_merged")
    found = sorted(source.model.parent.glob(f"{name}*.onnx"), key=lambda path: len(path.name))
    return next((path for path in found if path.name == name + variant), found[0] if found else None)


def _read_sizes(config: Settings) -> ConfiguredSizes:
    heads = config.size("num_attention_heads", "n_head", "n_heads")
    hidden = config.size("hidden_size", "n_embd", "d_model")
    return ConfiguredSizes(
        context=config.size("max_position_embeddings", "n_positions", "max_seq_len", "context_length"),
        vocabulary=config.size("vocab_size"),
        cache_heads=config.size("num_key_value_heads") or heads,
        head_width=config.size("head_dim", "head_size") or (hidden // heads if hidden and heads else None),
    )


def _read_special_tokens(folder: Path, settings: Settings) -> dict[str, str]:
    named = {**read_settings(folder / "special_tokens_map.json").items}
    named |= {name: item for name, item in settings.items.items() if item}
    tokens = {name: item.get("content") if isinstance(item, dict) else item for name, item in named.items()}
    return {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)}


def _find_model(folder: Path, configured: str | None) -> Path:
    """Find the ONNX file that the configuration names, or the one with a usual name, or the only one."""
    found = sorted(path for place in (folder, folder / "onnx") for path in place.glob("*.[oO][nN][nN][xX]"))
    found = [path for path in found if not path.name.startswith(".")]
    usual = [path for name in (configured or "", *_MODELS) for path in found if path.name.lower() == name.lower()]
    if not found:
        remedy = "export one with its cache: optimum-cli export onnx --task text-generation-with-past"
        raise BadFileError(printable(f"{folder} has no model.onnx, nor has its onnx/; {remedy}"))
    need(usual or len(found) == 1, f"{folder} holds several models; name one of {', '.join(map(str, found))}")
    return (usual or found)[0]


def _read_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises no class of its own
        raise BadFileError(printable(f"{path} is not a tokenizer ({error}); download it again")) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _read_template(folder: Path, settings: Settings) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    template = settings.items.get("chat_template") or read_settings(folder / "chat_template.json").items.get(
        "chat_template"
    )
    if isinstance(template, list):
        named = {item.get("name"): item.get("template") for item in template if isinstance(item, dict)}
        template = named.get("default", template)
    if template is not None and not isinstance(template, str):
        raise BadFileError(printable(f"the chat_template in {folder} is not text, nor a list with one named 'default'"))
    return template
