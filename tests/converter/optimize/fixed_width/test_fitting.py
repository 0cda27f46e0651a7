"""`weight_bits` and `fp16` say what they lose, and keep a budget if they are given one."""

import re

import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.converter.optimize.fixed_width import fitting
from onnx2mnn.schema.decode import weight_bits
from onnx2mnn.schema.file import read_model
from tests.converter.optimize.bit_widths.models import encoder, error_of, images, network, said, tokens, weights
from tests.support import model_of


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
    monkeypatch.setattr(fitting, limit, 1000)
    done = onnx2mnn.convert(encoder(), tmp_path / "m.mnn", weight_bits=4)
    assert "was not measured, because the model is too large to run quickly" in said(done)


def test_a_width_that_breaks_the_budget_is_refused(tmp_path):
    with pytest.raises(onnx2mnn.RefusedError, match=r"over the budget of 0\.02"):
        onnx2mnn.convert(network(), tmp_path / "m.mnn", inputs=images(6), weight_bits=3, max_error=0.02)
    assert not list(tmp_path.iterdir())


def test_verify_holds_a_file_to_the_budget_that_its_width_has_kept(tmp_path):
    done = onnx2mnn.convert(network(), tmp_path / "m.mnn", inputs=images(6), weight_bits=3, max_error=0.6)
    assert done.bytes < 1.05 * onnx2mnn.convert(network(), tmp_path / "plain.mnn", weight_bits=3).bytes
    report = onnx2mnn.verify(network(), done.path, inputs=images(6))
    assert report.summary == "verified: the outputs are within the file's budget of 0.6 in 6 runs"


@pytest.mark.parametrize(("channels", "has_samples"), [(3, False), (8, True)])
def test_biases_take_up_the_mean_error_on_samples_or_on_generated_images(channels, has_samples, tmp_path, monkeypatch):
    text = f"g (float[1,{channels},16,16] x) => (y) {{ a = Conv(x, first, bias) r = Relu(a) y = Conv(r, second) }}"
    random, shapes = np.random.default_rng(0), {"first": (128, channels, 1, 1), "second": (64, 128, 1, 1)}
    model = model_of(text, weights=weights(**shapes) | {"bias": random.normal(0, 4, 128).astype("f4")})
    unseen, *samples = [{"x": x} for x in random.uniform(0, 1, (5, 1, channels, 16, 16)).astype("f4")]
    corrected = onnx2mnn.convert(model, tmp_path / "m.mnn", weight_bits=4, inputs=samples if has_samples else None)
    assert onnx2mnn.verify(model, corrected.path, inputs=[unseen]).ok
    monkeypatch.setattr(fitting, "_QUICK_BYTES", 0)
    plain = onnx2mnn.convert(model, tmp_path / "plain.mnn", weight_bits=4)
    assert error_of(corrected.path, model, [unseen]) < 0.5 * error_of(plain.path, model, [unseen])


@pytest.mark.parametrize(("bits", "wider"), [(4, 8), (8, 16)])
def test_a_tiny_kernel_is_stored_wider_for_a_hundredth_of_the_file(bits, wider, tmp_path):
    text = "g (float[1,1,8,8] x) => (y) { a = Conv(x, tiny) b = Conv(a, up) y = Conv(b, large) }"
    model = model_of(text, weights=weights(tiny=(32, 1, 3, 3), up=(500, 32, 1, 1), large=(300, 500, 1, 1)))
    file = read_model(onnx2mnn.convert(model, tmp_path / "m.mnn", weight_bits=bits).path)
    assert [weight_bits(op.main, file) for op in file.net.ops if op.type == "Convolution"] == [wider, bits, bits]
