"""Defines the error by which the tokenizer and the chat template say that the engine cannot do something."""


class NoEquivalent(Exception):
    """The engine has no exact equivalent of `part`, which the message names as the source's files do."""

    def __init__(self, part: str, why: str = "has no equivalent in the engine") -> None:
        super().__init__(f"{part} {why}")
