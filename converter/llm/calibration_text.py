"""Turns the user's text into the prompts that the weights are rounded on."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from onnx2mnn.converter.llm.source import ModelFolder, read_text
from onnx2mnn.errors import BadFileError, printable
from onnx2mnn.option import need
from onnx2mnn.schema.lazy import Array
from onnx2mnn.transforms.ir.notes import Notes

_FEWEST_TOKENS, _ENOUGH_TOKENS = 16, 1000
_PROMPT_TOKENS, _MOST_PROMPTS = 512, 16
_MOST_CHARACTERS = 1 << 20


def read_token_ids(path: Path, source: ModelFolder, notes: Notes) -> Array:
    text = read_text(path)
    if "\0" in text:
        raise BadFileError(
            printable(f"{path} is not UTF-8 text; give a file of text like that which the model will see")
        )
    ids = np.array(source.tokenizer.encode(text[:_MOST_CHARACTERS]).ids)
    need(len(ids) >= _FEWEST_TOKENS, f"{path} has {len(ids)} tokens; give a text of {_ENOUGH_TOKENS:,} or more")
    if len(ids) < _ENOUGH_TOKENS:
        notes.add("inputs", f"the text has only {len(ids)} tokens; {_ENOUGH_TOKENS:,} or more give a better model")
    return ids


def cut_into_prompts(ids: Array, longest: int, notes: Notes) -> list[Array]:
    """Cut the text into pieces of at most `longest` tokens. Of a long text, pieces from all over it are taken."""
    pieces = np.array_split(ids, -(-len(ids) // min(_PROMPT_TOKENS, longest)))
    if len(pieces) > _MOST_PROMPTS:
        pieces = [pieces[index * len(pieces) // _MOST_PROMPTS] for index in range(_MOST_PROMPTS)]
        notes.add("inputs", f"{sum(map(len, pieces)):,} of the text's {len(ids):,} tokens were used")
    return pieces
