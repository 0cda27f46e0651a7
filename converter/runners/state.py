"""Carries a model's state from one run to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx2mnn import onnx_library
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.schema.metadata import State

SEQUENCE_STEPS = 32
"""The length of a sequence that is made up, where the user's samples are not one."""


class StateCarrier:
    """Fills in the state that a run leaves out: with the outputs of the run before, or at first with zeros."""

    def __init__(self, state: Sequence[State]) -> None:
        self._state, self._carried = state, Feeds()

    def strip(self, feeds: Feeds) -> Feeds:
        """Return the inputs that are not state."""
        names = {item.input for item in self._state}
        return {name: array for name, array in feeds.items() if name not in names}

    def is_whole(self, feeds: Feeds) -> bool:
        return all(item.input in feeds for item in self._state)

    def complete(self, feeds: Feeds) -> Feeds:
        shapes, known = {name: array.shape for name, array in feeds.items()}, self._carried | feeds
        for item in self._state:
            if item.input not in known:
                known[item.input] = np.zeros(item.find_start_shape(shapes), onnx_library.numpy_type(item.onnx_type))
        return known

    def advance(self, outputs: Mapping[str, Any]) -> None:
        self._carried = {item.input: outputs[item.output] for item in self._state if item.output in outputs}
