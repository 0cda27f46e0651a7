"""Which of an app's calls a recording keeps."""

import numpy as np

from onnx2mnn.converter.apps import sampling
from onnx2mnn.converter.apps.sampling import CallSampler


def keep(calls, count=16):
    sampler, kept = CallSampler(count), set()
    for number, feeds in enumerate(calls):
        kept = (kept | {str(number)}) - set(sampler.offer(str(number), feeds))
    return sorted(map(int, kept))


def test_a_long_stream_gives_its_first_call_and_late_ones():
    kept = keep({"x": np.float32([k])} for k in range(2000))
    assert len(kept) == 16 and kept[0] == 0 and sum(k > 1000 for k in kept) >= 4


def test_a_rare_branch_and_a_rare_shape_are_kept():
    calls = [{"x": np.full(300 if k == 700 else 4, k), "switch": np.array(k == 400)} for k in range(1000)]
    assert {400, 700} <= set(keep(calls))


def test_a_decoders_steps_are_spread_over_its_lengths():
    lengths = [k % 100 for k in keep({"past": np.full(k % 100, k), "token": np.array([[k]])} for k in range(1000))]
    assert {length.bit_length() for length in lengths} == set(range(8))


def test_equal_calls_count_once():
    assert len(keep({"x": np.float32([k % 3])} for k in range(50))) == 3


def test_the_bytes_are_bounded(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_BYTES", 1000)
    assert len(keep({"x": np.full(100, k, np.float32)} for k in range(50))) == 2
    assert keep([{"x": np.zeros(300, np.float32)}]) == []
