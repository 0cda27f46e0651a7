"""What the tests of language models share."""

import json

import numpy as np
import onnxruntime

from onnx2mnn.converter.accuracy.metrics import measure_logits
from onnx2mnn.schema.file import read_model

IDS = np.random.default_rng(0).integers(6, 300, 120).tolist()
CALLS = [IDS[:50], *([token] for token in IDS[50:55]), IDS[55:117], *([token] for token in IDS[117:])]


class Reference:
    """ONNX Runtime on a model of `decoders`."""

    def __init__(self, source):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(source / "model.onnx", options)

    def logits(self, ids):
        """Those of every position, in one call, so that the model's own cache plays no part."""
        known = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "position_ids": [range(len(ids))]}
        feeds = {
            x.name: np.array(known[x.name])
            if x.name in known
            else np.zeros([1, *(n if isinstance(n, int) else 0 for n in x.shape[1:])], np.float32)
            for x in self._session.get_inputs()
        }
        return self._session.run(["logits"], feeds)[0][0]


def compared(engine, source, folder, **settings):
    """The error, the KL divergence and the agreement, over a prompt, single steps, and a second prompt."""
    engine("load", str(folder), settings)
    return measure_logits(engine("logits", CALLS), Reference(source).logits(IDS)[np.cumsum(list(map(len, CALLS))) - 1])


def ops_of(folder):
    return read_model(folder / "llm.mnn").net.ops


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def edit_json(path, **changes):
    path.write_text(json.dumps((read_json(path) if path.exists() else {}) | changes))
