"""Serves MNN's LLM engine."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np


class LlmEngine:
    def start(self) -> str:
        import MNN

        return str(MNN.version())

    def load(self, config: str, is_embedder: bool) -> None:
        """Load a folder as the manual's example does: with its own settings, and no call of `set_config`."""
        import MNN

        folder, name = os.path.split(config)
        os.chdir(folder)  # on Windows, MNN opens only a path that the ANSI code page can spell
        self._llm = MNN.llm.create(f"./{name}", is_embedder)  # which loads an embedder
        if not is_embedder and not self._llm.load():
            raise RuntimeError("it did not load the folder")

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [list(self._llm.tokenizer_encode(text)) for text in texts]

    def decode(self, ids: list[int]) -> list[str]:
        return [self._llm.tokenizer_decode(token) for token in ids]

    def prompt(self, messages: list[dict[str, Any]], context: dict[str, Any]) -> str:
        """Render a conversation. The engine keeps each key of a context, so a later call must give it again."""
        if context:
            self._llm.set_config(json.dumps({"jinja": {"context": {"tools": [], **context}}}))
        return str(self._llm.apply_chat_template([{"role": "json", "content": json.dumps(each)} for each in messages]))

    def logits(self, calls: list[list[int]]) -> Any:
        """Return the last row of logits after each call of one sequence."""
        self._llm.reset()
        return np.stack([np.array(self._llm.forward(ids).read()).ravel() for ids in calls])

    def vectors(self, texts: list[str]) -> Any:
        return np.stack([np.array(self._llm.txt_embedding(text).read()).ravel() for text in texts])
