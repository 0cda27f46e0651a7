import numpy as np
import pytest

import onnx2mnn
from onnx2mnn.converter.samples.generated import STYLES, InputGenerator, read_input_spec
from onnx2mnn.converter.samples.settings import SampleSettings
from tests.converter.verify.models import BUNDLED, converted
from tests.support import model_of


def generate(signature, body="", weights=None, shapes=None, ranges=None, seed=0, style=STYLES[0]):
    graph = model_of(f"g ({signature}) => (float y) {{ {body} }}", weights=weights).graph
    settings = SampleSettings(input_shapes=shapes, input_ranges=ranges, seed=seed)
    maker = InputGenerator(graph, [read_input_spec(info) for info in graph.input], settings)
    return next(maker.propose(0, None, style))[1]


def test_indices_cover_the_table_that_they_reach_and_no_more():
    body = "flat = Flatten (a) table = DequantizeLinear (q, s) y = Gather <axis = 1> (table, flat)"
    weights = {"q": np.zeros((50, 7), np.int8), "s": np.float32(1)}
    assert set(generate("int64[9,40] a", body, weights)["a"].flat) == set(range(7))


def test_a_decoder_gets_a_cache_with_a_mask_and_positions_to_match():
    signature = "int64[b,s] input_ids, int64[b,t] attention_mask, int64[b,s] position_ids, float[b,2,p,8] past_key"
    feeds = generate(signature, shapes={"input_ids": [2, 3]})
    assert feeds["past_key"].shape == (2, 2, 4, 8)
    assert feeds["attention_mask"].tolist() == [[1] * 7] * 2
    assert feeds["position_ids"].tolist() == [[4, 5, 6]] * 2


def test_names_and_uses_give_sensible_values():
    signature = "int64[b,n] ids, int64[b] ids_lengths, int64 sr, float[3] scales, float[99] v, float[?,3,?,?] image"
    feeds = generate(signature, "y = Sqrt (v)")
    assert feeds["ids_lengths"].tolist() == [feeds["ids"].shape[1]]
    assert feeds["sr"] == 16000
    assert min(feeds["scales"].min(), feeds["v"].min()) > 0
    assert feeds["image"].shape == (1, 3, 224, 224)


@pytest.mark.parametrize("label", ["sequence_length", "other"])
def test_a_waveform_and_its_mask_are_long_whatever_their_axis_is_called(label):
    feeds = generate(f"int64[batch,{label}] attention_mask, float[batch,sequence_length] input_values")
    assert feeds["input_values"].shape == feeds["attention_mask"].shape == (1, 4096)


@pytest.mark.parametrize("style", STYLES[1:])
def test_probes_stay_valid(style):
    signature = "int64[4,9] mask, int64[99] ids, int64[2] size, int64[99] divisor, float[99] v, float[99] given"
    body = "a = Gather (table, ids) n = Add (size, size) b = Reshape (v, n) c = Div (ids, divisor) y = Sqrt (v)"
    feeds = generate(signature, body, {"table": (50, 4)}, ranges={"given": (2, 3)}, style=style)
    assert feeds["mask"][:, 0].all() and not feeds["mask"][:, -1].any() and (np.diff(feeds["mask"]) <= 0).all()
    assert min(feeds["ids"].min(), feeds["size"].min()) >= 0 and feeds["size"].max() <= 3
    assert min(feeds["divisor"].min(), feeds["v"].min()) > 0
    assert 2 <= feeds["given"].min() <= feeds["given"].max() <= 3


def test_ranges_and_seeds():
    feeds = generate("int32[200] a, float[200] b", ranges={"a": (-2, 1), "b": (5, 6)})
    assert set(feeds["a"]) == {-2, -1, 0, 1}
    assert 5 <= feeds["b"].min() < feeds["b"].max() <= 6
    first, again, other = (generate("float[4] x", seed=seed)["x"].tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_a_dynamic_model_runs_at_several_sizes_and_a_fixed_one_at_its_own(tmp_path):
    text = "g (float[batch,seq] x) => (float[batch,seq] y) { y = Tanh (x) }"
    report = onnx2mnn.verify(*converted(tmp_path, text), **BUNDLED)
    assert len({run.input_shapes["x"] for run in report.runs}) == 3
    report = onnx2mnn.verify(*converted(tmp_path, text, input_shapes={"x": [4, 5]}), **BUNDLED)
    assert {run.input_shapes["x"] for run in report.runs} == {(4, 5)}


def test_other_sizes_are_tried_until_the_model_runs(tmp_path):
    text = "g (float[n,3,h,w] x) => (float[n,3,h,w] y) { y = Add (x, rows) }"
    report = onnx2mnn.verify(*converted(tmp_path, text, {"rows": (48, 1)}), **BUNDLED)
    assert report.ok
    assert {run.input_shapes["x"][2] for run in report.runs} == {48}


def test_when_no_size_fits_the_flags_are_named(tmp_path):
    files = converted(tmp_path, "g (float[n] x) => (float[n] y) { y = MatMul (x, w) }", {"w": (37, 37)})
    report = onnx2mnn.verify(*files, **BUNDLED)
    assert (report.ok, bool(report), report.exit_status) == (False, False, 3)
    assert "could not verify" in report.summary
    assert "--input-shape" in report.summary
    assert onnx2mnn.verify(*files, input_shapes={"x": [37]}, **BUNDLED).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shapes": {"xs": [1, 2]}}, "did you mean 'x'"),
        ({"input_shapes": {"x": [1, 3]}}, "does not fit"),
        ({"input_ranges": {"x": (2, 1)}}, "not a range"),
        ({"input_ranges": {"x": (0, 300)}}, "not a range of uint8"),
        ({"rtoll": 1}, "did you mean 'rtol'"),
        ({"atol": float("nan")}, "atol"),
        ({"runs": 0}, "runs"),
        ({"runs": 2, "inputs": "a.npz"}, "generated inputs"),
        ({"precision": "fp16", "mnn_engine": "mnn"}, "simulated"),
    ],
)
def test_options_that_make_no_sense(tmp_path, options, message):
    files = converted(tmp_path, "g (uint8[n,2] x) => (float[n,2] y) { y = Cast <to = 1> (x) }")
    with pytest.raises(onnx2mnn.UsageError, match=message):
        onnx2mnn.verify(*files, **BUNDLED | options)
