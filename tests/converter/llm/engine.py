"""The real LLM engine for tests, which `io/wire.py` serves in a child process. It imports nothing of ours."""

import json

import MNN
import numpy as np


class Engine:
    def load(self, folder, settings):
        self._llm = MNN.llm.create(f"{folder}/config.json")
        self._llm.set_config(json.dumps({"thread_num": 1, **settings}))
        assert self._llm.load()

    def each(self, method, arguments):
        return [getattr(self._llm, method)(argument) for argument in arguments]

    def vectors(self, folder, texts):
        embedder = MNN.llm.create(f"{folder}/config.json", True)
        return np.stack([np.array(embedder.txt_embedding(text).read()).ravel() for text in texts])

    def prompt(self, template, messages, context):
        self._llm.set_config(json.dumps({"jinja": {"context": 0}}))  # or the keys of earlier contexts would stay
        self._llm.set_config(json.dumps({"jinja": {"chat_template": template, "context": {"": 0, **context}}}))
        return self._llm.apply_chat_template([{"role": "json", "content": json.dumps(each)} for each in messages])

    def logits(self, calls, start=0):
        self._llm.reset()
        self._llm.set_context({"all_seq_len": start})
        return np.concatenate([np.array(self._llm.forward(ids).read())[0] for ids in calls])

    def respond(self, prompt, most):
        """The text, and the ids that were drawn."""
        return self._llm.response(prompt, 0, most), self._llm.get_context()["output_tokens"]

    def draw(self, prompt, most):
        """The ids alone, for a model whose answers are no text."""
        self._llm.reset()
        return self._llm.generate(self._llm.tokenizer_encode(self._llm.apply_chat_template(prompt)), most)
