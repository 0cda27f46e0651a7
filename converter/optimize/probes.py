"""Estimates how far an error at each op moves the outputs, by sending random probes backwards through a run.

A probe is a random sign for each output value. Its product with any change of the outputs has that change's squared
norm as its expected square, so one backward pass estimates the effect of every op at once.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.runtime_ref.mnn import MnnExecutor
from onnx2mnn.runtime_ref.mnn.tape import Tape, Watch


def send_probe(executor: MnnExecutor, feeds: Feeds, watch: Watch, norms: Mapping[str, float], seed: int) -> None:
    """Run a sample, and send one probe back to the ops that `watch` listens to. Each output counts over its norm."""
    tape = Tape(watch, random := np.random.default_rng(seed))
    outputs = executor.trace(feeds, tape.record)
    floats = {name: y for name, y in outputs.items() if y.dtype == np.float32 and norms.get(name)}
    tape.send_back(
        [
            (y, random.choice(np.array([-1, 1], np.float32) / np.float32(norms[name]), y.shape))
            for name, y in floats.items()
        ]
    )
