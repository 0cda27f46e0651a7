"""Builds the engine's BPE model: a sorted table of strings with their ids, and merges by rank.

The table may hold several strings for one id, and ids of our own that no text ends in. With merges that outrank the
model's, that lets a marked piece of text become one given token, which is how missing features are made up for.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

from onnx2mnn.converter.llm.tokenizer.steps import encode_string
from onnx2mnn.converter.llm.unsupported import NoEquivalent


class Vocabulary:
    def __init__(self, ids: Mapping[str, int], merges: Sequence[Sequence[str]], size: int) -> None:
        """Start from a tokenizer's own ids and merges.

        `size` is above every id that the model or the tokenizer knows.
        """
        self.ids = dict(ids)
        self.texts = {token: text for text, token in ids.items()}
        self._merges = [(ids[left], ids[right]) for left, right in merges]
        self._first_merges: dict[tuple[int, int], None] = {}
        self._size = size

    def alias(self, text: str, token: int) -> None:
        """Make `text` give a token too. The engine decodes a token as the last of its strings."""
        if text > self.texts[token] or self.ids.setdefault(text, token) != token:
            raise NoEquivalent(f"the token '{self.texts[token]}'", "cannot be spelled so that the engine finds it")

    def join(self, marked: str, token: int) -> None:
        """Make a piece that is `marked`, and starts with a character that no token has, become the one `token`."""
        for stop in range(1, len(marked)):
            if marked[:stop] not in self.ids:
                self.ids[marked[:stop]], self.texts[self._size] = self._size, marked[:stop]
                self._size += 1
            self._first_merges[self.ids[marked[:stop]], self.ids[marked[stop]]] = None
        self.alias(marked, token)

    def encode(self) -> bytes:
        entries = [(text.encode(), token) for text, token in self.ids.items()]
        found = set(self.ids.values())
        entries += [(self.texts.get(token, "").encode(), token) for token in range(self._size) if token not in found]
        entries.sort(key=lambda entry: entry[0])  # of equal strings, the engine finds the first
        ranks = {pair: rank for rank, pair in enumerate([*self._first_merges, *self._merges])}
        return b"".join(
            [
                struct.pack("<BIBBI", 0, len(entries), 0, 0, len(ranks)),
                *(encode_string(text) + struct.pack("<I", token) for text, token in entries),
                *(struct.pack("<III", *pair, ranks[pair]) for pair in sorted(ranks)),
            ]
        )
