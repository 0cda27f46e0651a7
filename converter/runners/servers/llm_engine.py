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

    def load(self, config: str, settings: dict[str, Any]) -> None:
        """Load a folder with its own settings, but for one thread."""
        import MNN

        folder, name = os.path.split(config)
        os.chdir(folder)  # on Windows, MNN opens only a path that the ANSI code page can spell
        self._llm = MNN.llm.create(f"./{name}")
        self._llm.set_config(json.dumps({"thread_num": 1}))
        if not self._llm.load():
            raise RuntimeError("it did not load the folder")

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [list(self._llm.tokenizer_encode(text)) for text in texts]

    def decode(self, ids: list[int]) -> list[str]:
        return [self._llm.tokenizer_decode(token) for token in ids]

    def prompts(self, chats: list[list[dict[str, str]]]) -> list[str]:
        return [self._llm.apply_chat_template(chat) for chat in chats]

    def logits(self, calls: list[list[int]]) -> Any:
        """Return the last row of logits after each call of one sequence."""
        self._llm.reset()
        return np.stack([np.array(self._llm.forward(ids).read()).ravel() for ids in calls])
