"""Makes the prompts that a language model is calibrated on, from the user's text or from our own.

Ours is `texts/calibration.txt`, which was written by a language model for this purpose. A line of four dashes parts its
passages. In a conversation, `? ` starts a turn of the user and `= ` one of the assistant.
"""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import numpy as np

from onnx2mnn.converter.llm.chat.conversations import Conversation
from onnx2mnn.converter.llm.settings import explain_read_errors
from onnx2mnn.converter.llm.source import ModelFolder
from onnx2mnn.errors import BadFileError, printable
from onnx2mnn.option import need
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.notes import Notes

_FEWEST_TOKENS, _ENOUGH_TOKENS = 16, 1000
_PROMPT_TOKENS, _MOST_PROMPTS = 512, 16
_PIECE_BYTES = 4096
"""About twice what a prompt's tokens take in English."""
_ROLES = "user", "assistant"
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def read_prompts(path: Path, source: ModelFolder, notes: Notes) -> list[Array]:
    """Return the token ids of the user's text, in prompts. Of a long file, only pieces from all over it are read."""
    with explain_read_errors(path):
        pieces = list(_read_pieces(path))
    if any("\0" in piece for piece in pieces):
        remedy = "give a file of text like that which the model will see"
        raise BadFileError(printable(f"{path} is not UTF-8 text; {remedy}"))
    runs = [np.array(source.tokenizer.encode(piece).ids) for piece in pieces]
    count = sum(map(len, runs))
    need(count >= _FEWEST_TOKENS, f"{path} has {count} tokens; give a text of {_ENOUGH_TOKENS:,} or more")
    if count < _ENOUGH_TOKENS:
        notes.add("inputs", f"the text has only {count} tokens; {_ENOUGH_TOKENS:,} or more give a better model")
    prompts = [run[:_PROMPT_TOKENS] for run in runs if len(run)] if len(runs) > 1 else cut_prompts(runs, _PROMPT_TOKENS)
    prompts = _spread(prompts)
    if (used := sum(map(len, prompts))) < count:
        notes.add("inputs", f"{used:,} tokens from all over the text were used")
    return prompts


def _read_pieces(path: Path) -> Iterator[str]:
    """Yield the whole of a short text, or a piece for each prompt. A pipe has no size, and gives its start."""
    most, size = _MOST_PROMPTS * _PIECE_BYTES, path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size - _PIECE_BYTES + 1, size // _MOST_PROMPTS) if size > most else [0]:
            if start:
                file.seek(start)
            data = file.read(_PIECE_BYTES if size > most else most)
            decoder = codecs.getincrementaldecoder("utf-8-sig")()  # which holds back a character that is cut short
            yield decoder.decode(data.lstrip(_CONTINUATION_BYTES) if start else data).replace("\r\n", "\n")


def make_own_prompts(source: ModelFolder) -> list[Array]:
    """Return the token ids of our own passages, with the conversations in the model's chat template."""
    text = resources.files(__package__).joinpath("texts/calibration.txt").read_text("utf-8")
    prompts, template = [], source.try_template()
    for passage in text.split("\n----\n"):
        turns = re.split(r"^[?=] ", passage, flags=re.MULTILINE)[1:]
        chat = [{"role": role, "content": turn.strip()} for role, turn in zip(itertools.cycle(_ROLES), turns)]
        rendered = (
            template.try_render(Conversation(chat, {"add_generation_prompt": False})) if chat and template else ""
        )
        ids = source.tokenizer.encode(rendered or "".join(turns) or passage, add_special_tokens=not rendered).ids
        prompts.append(np.array(ids[:_PROMPT_TOKENS]))
    return [prompt for prompt in prompts if len(prompt)] or [np.arange(_FEWEST_TOKENS)]


def cut_prompts(prompts: list[Array], longest: int) -> list[Array]:
    """Cut each prompt into equal pieces of at most `longest` tokens."""
    return [piece for ids in prompts for piece in np.array_split(ids, -(-len(ids) // longest))]


def _spread(prompts: list[Array]) -> list[Array]:
    count = min(len(prompts), _MOST_PROMPTS)
    return [prompts[index * len(prompts) // count] for index in range(count)]
