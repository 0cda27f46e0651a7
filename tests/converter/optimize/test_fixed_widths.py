"""`weight_bits` and `fp16` say what they lose, and keep a budget if they are given one."""

import re

import pytest

import onnx2mnn
from onnx2mnn.converter.optimize import fixed_widths
from tests.converter.optimize.bit_widths.models import encoder, error_of, images, network, said, tokens


def stated_error(done):
    return float(re.search(r"the relative error is (\S+) on", said(done))[1])


@pytest.mark.parametrize("options", [{"weight_bits": 3}, {"weight_bits": 8}, {"fp16": True}])
def test_the_error_on_samples_is_that_on_the_runtime(options, tmp_path):
    done = onnx2mnn.convert(network(), tmp_path / "m.mnn", inputs=images(6), **options)
    assert "on 6 samples" in said(done)
    assert stated_error(done) == pytest.approx(error_of(done.path, network(), images(6)), rel=0.05)


def test_without_samples_the_error_is_measured_on_generated_inputs(tmp_path):
    done = onnx2mnn.convert(encoder(), tmp_path / "m.mnn", weight_bits=4)
    assert "generated inputs" in said(done)
    assert stated_error(done) == pytest.approx(error_of(done.path, encoder(), tokens(8)), rel=0.2)


@pytest.mark.parametrize("limit", ["_QUICK_BYTES", "_QUICK_VALUES"])
def test_a_large_model_is_said_not_to_be_measured(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(fixed_widths, limit, 1000)
    done = onnx2mnn.convert(encoder(), tmp_path / "m.mnn", weight_bits=4)
    assert "was not measured, because the model is too large to run quickly" in said(done)


def test_a_width_that_breaks_the_budget_is_refused(tmp_path):
    with pytest.raises(onnx2mnn.RefusedError, match=r"over the budget of 0\.02"):
        onnx2mnn.convert(network(), tmp_path / "m.mnn", inputs=images(6), weight_bits=3, max_error=0.02)
    assert not list(tmp_path.iterdir())


def test_verify_holds_a_file_to_the_budget_that_its_width_has_kept(tmp_path):
    done = onnx2mnn.convert(network(), tmp_path / "m.mnn", inputs=images(6), weight_bits=3, max_error=0.6)
    assert done.bytes < 1.01 * onnx2mnn.convert(network(), tmp_path / "plain.mnn", weight_bits=3).bytes
    report = onnx2mnn.verify(network(), done.path, inputs=images(6))
    assert report.summary == "verified: the outputs are within the file's budget of 0.6 in 6 runs"
