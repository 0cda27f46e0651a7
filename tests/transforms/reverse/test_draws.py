"""A model that draws can be verified after it has come back to ONNX."""

import pytest

import onnx2mnn
from tests.support import model_of


@pytest.mark.parametrize("op", ["Bernoulli", "RandomNormalLike", "Multinomial<sample_size=30>"])
def test_both_sides_share_the_draws(op, tmp_path):
    model = model_of(f"g (float[20,30] x) => (y) {{ p = Sigmoid(x) y = {op}(p) }}")
    converted = onnx2mnn.convert(model, tmp_path / "model.mnn").path
    report = onnx2mnn.verify(onnx2mnn.to_onnx(converted).path, converted, mnn_engine="reference")
    assert report.ok, report.summary
