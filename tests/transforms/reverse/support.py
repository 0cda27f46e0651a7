"""Take a model to MNN and back, and compare on ONNX Runtime."""

from collections import Counter

import onnx
import pytest

import onnx2mnn
from onnx2mnn.onnx_graphs import all_nodes
from tests.harness import peer
from tests.support import assert_close, feeds_for, model_of, run_onnxruntime


def round_trip(folder, text, *runs, weights=None, opset=21, back_at=None, by_peer=False, rtol=None, **options):
    """The model that comes back. It is valid, and gives the original's values for each of `runs`."""
    original, source, converted = model_of(text, opset, weights), folder / "in.onnx", folder / "model.mnn"
    if by_peer:
        onnx.save(original, source)
        if not peer.INSTALLED:
            pytest.skip("this MNN comes without its converter")
        assert peer.convert(source, converted, *options.get("flags", ()))
    else:
        onnx2mnn.convert(original, converted, **options)
    path = onnx2mnn.to_onnx(converted, folder / "back.onnx", opset=back_at).path
    onnx.checker.check_model(path, full_check=True)
    back = onnx.load(path)
    data_sets = [feeds_for(original, given, seed) for seed, given in enumerate(runs or [{}])]
    narrowed = [feeds_for(back, feeds) for feeds in data_sets]
    for got, want in zip(run_onnxruntime(back, narrowed), run_onnxruntime(original, data_sets), strict=True):
        for name in want:
            assert_close(got[name], want[name], name, rtol, rtol)
    return back


def operators(model):
    return Counter(node.op_type for node in all_nodes(model.graph.node))
