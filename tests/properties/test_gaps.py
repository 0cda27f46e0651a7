"""Each excuse for doing without ONNX Runtime still holds."""

import re

import pytest

from onnx2mnn.runtime_ref.onnx import OnnxExecutor
from tests.properties import gaps
from tests.support import Gap, ask_onnxruntime, assert_converts, feeds_for, model_of

SHOWN = {name: gap for name, gap in vars(gaps).items() if isinstance(gap, Gap) and gap.example}


@pytest.mark.parametrize("name", SHOWN)
def test_the_gap_is_real(name):
    model = model_of(**SHOWN[name].example)
    feeds = feeds_for(model, {})
    _, failure = ask_onnxruntime(model, [feeds], [OnnxExecutor(model).run(feeds)])
    assert re.search(SHOWN[name].sign, failure, re.DOTALL), failure or "ONNX Runtime now agrees; delete this gap"


@pytest.mark.parametrize("excuses", [{}, {"onnxruntime_gaps": [gaps.NO_KERNEL]}])
def test_onnxruntime_is_not_dropped_without_a_reason_that_fits(excuses):
    with pytest.raises(AssertionError, match="till opset 28"):
        assert_converts(**gaps.OPSET_29.example, **excuses)


def test_a_reason_that_does_not_hold_fails():
    with pytest.raises(AssertionError, match="no longer holds"):
        assert_converts("g (float[2] x) => (y) { y = Neg (x) }", onnxruntime_fails="It cannot negate.")
