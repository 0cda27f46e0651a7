"""On a runtime that is older than its target, a file is right or does not run."""

import pytest

from tests.harness.old_release import OLD_PYTHON, needs_old
from tests.harness.runtime import run_on_runtime
from tests.support import assert_runs_close, convert_text, feeds_for, model_of, run_onnxruntime

pytestmark = needs_old

GRU = "g (float[T,2,3] x) => (y, h) {{ y, h = GRU<hidden_size=5, {}>(x, w, r, b) }}"
ONE_WAY, TWO_WAYS = ({"w": (n, 15, 3), "r": (n, 15, 5), "b": (n, 30)} for n in (1, 2))
SUM = "g ({}[2,N] x) => (y) <int64 axis = {{1}}> {{ y = CumSum<{}>(x, axis) }}"
CASES = {
    "gru": (GRU.format("linear_before_reset=0"), ONE_WAY, {}),
    "gru in both directions": (GRU.format('direction="bidirectional"'), TWO_WAYS, {}),
    "gru with a late reset": (GRU.format("linear_before_reset=1"), ONE_WAY, {}),
    "cumsum": (SUM.format("float", "reverse=0"), {}, {"N": 9}),
    "cumsum backwards": (SUM.format("int64", "reverse=1, exclusive=1"), {}, {"N": 9}),
    "unique": ("g (int64[N] x) => (y, at, back, counts) { y, at, back, counts = Unique(x) }", {}, {"x": [3, 0, 3, 2]}),
    "multinomial": (
        "g (float[2,4] x) => (y) { y = Multinomial<sample_size=8>(x) }",
        {},
        {"x": [[-99, -99, 0, -99], [-99, 0, -99, -99]]},
    ),
}


@pytest.mark.parametrize("options", [{}, {"target_version": "3.0"}], ids=["default", "3.0"])
@pytest.mark.parametrize(("text", "weights", "given"), CASES.values(), ids=CASES)
def test_what_some_release_gets_wrong_is_right_on_the_oldest(text, weights, given, options, tmp_path):
    model = model_of(text, weights=weights)
    data_sets = [feeds_for(model, given, seed) for seed in range(2)]
    results = run_on_runtime(convert_text(model, tmp_path, **options), data_sets, python=OLD_PYTHON)
    assert_runs_close(results, run_onnxruntime(model, data_sets), "MNN 3.0.0")
