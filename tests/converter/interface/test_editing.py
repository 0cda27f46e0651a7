"""`--input-shape` and `--image-input` change what a file takes."""

import numpy as np
import onnx
import pytest
from PIL import Image

import onnx2mnn
from onnx2mnn.converter.cli import main
from onnx2mnn.schema.alarms import without_alarms
from onnx2mnn.schema.file import read_model
from tests.converter.verify.models import BUNDLED, REAL
from tests.support import model_of, op_counts, run_onnxruntime

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.25])


def run(path, **feeds):
    return onnx2mnn.InferenceSession(path).run(None, feeds)[0]


def pixels(channels):
    return np.random.default_rng(0).integers(256, size=(1, 5, 6, channels), dtype=np.uint8)


def test_a_declared_size_is_replaced(tmp_path):
    text = "g (float[10,3,8,8] x) => (float[10,4,6,6] y) <float[10,4,6,6] c> { c = Conv(x, w) y = Relu(c) }"
    onnx.save(model_of(text, weights={"w": (4, 3, 3, 3)}), source := tmp_path / "m.onnx")
    path = onnx2mnn.convert(source, input_shapes={"x": [1, -1, 5, 9]}).path
    assert onnx2mnn.inspect(path)["outputs"][0]["shape"] == [1, 4, 3, 7]
    report = onnx2mnn.verify(source, path, **REAL)
    assert (
        report.ok and report.engines["onnx"].name == "onnxruntime" and report.runs[0].input_shapes["x"] == (1, 3, 5, 9)
    )


def test_a_graph_that_cannot_take_the_size_is_refused_with_the_node():
    text = "g (float[10,6] x) => (y) <int64[3] s = {10,2,3}> { [split] y = Reshape(x, s) }"
    (problem,) = onnx2mnn.check(model_of(text), input_shapes={"x": [1, 6]}).problems
    assert (problem.node, problem.operator) == ("split", "Reshape")


@pytest.mark.parametrize("order", ["rgb", "bgr"])
@pytest.mark.parametrize("form", ["rgb", "bgr", "rgba", "bgra", "gray"])
@pytest.mark.parametrize("shape", ["1,3,H,W", "1,H,W,3"])
def test_pixels_become_the_models_input(tmp_path, shape, form, order):
    model, given = model_of(f"g (float[{shape}] x) => (y) {{ y = Neg(x) }}"), pixels(1 if form == "gray" else len(form))
    how = {"image_mean": MEAN, "image_std": STD, "channel_order": order}
    path = onnx2mnn.convert(model, tmp_path / "m.mnn", image_inputs={"x": form}, **how).path
    want = (given[..., [0 if form == "gray" else form.index(colour) for colour in order]] / 255 - MEAN) / STD
    np.testing.assert_allclose(-run(path, x=given), want.transpose(0, 3, 1, 2) if shape[2] == "3" else want, atol=1e-5)


@pytest.mark.parametrize("shape", ["1,1,5,6", "N,5,6"])
def test_colours_become_grey_as_in_pillow(tmp_path, shape):
    model = model_of(f"g (float[{shape}] x) => (y) {{ y = Abs(x) }}")
    path = onnx2mnn.convert(model, tmp_path / "m.mnn", image_inputs={"x": "bgra"}, image_scale=1).path
    want = Image.fromarray(pixels(4)[0, ..., 2::-1]).convert("L")
    np.testing.assert_allclose(run(path, x=pixels(4)).reshape(5, 6), want, atol=0.51)


@pytest.mark.parametrize(("pads", "left"), [(0, 0), (1, 1)])
def test_the_first_convolution_takes_in_what_it_can_exactly(tmp_path, pads, left):
    text = f"g (float[1,3,5,6] x) => (y) {{ y = Conv<pads=[{pads},{pads},{pads},{pads}]>(x, w) }}"
    model, how = model_of(text, weights={"w": (8, 3, 3, 3)}), {"image_mean": MEAN, "image_std": STD}
    path = onnx2mnn.convert(model, tmp_path / "m.mnn", image_inputs={"x": "bgra"}, **how).path
    counts = op_counts(without_alarms(read_model(path).net))
    assert (counts["BinaryOp"], counts["GatherV2"]) == (left, 0)
    x = ((pixels(4)[..., 2::-1] / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)
    (want,) = run_onnxruntime(model, [{"x": x}])
    np.testing.assert_allclose(run(path, x=pixels(4)), want["y"], atol=1e-4)


def test_a_branch_reads_the_normalised_input(tmp_path):
    text = """g (float[1,3,5,6] x, bool c) => (y) {
        y = If <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Abs(x) }> (c) }"""
    path = onnx2mnn.convert(model_of(text), tmp_path / "m.mnn", image_inputs={"x": "rgb"}).path
    np.testing.assert_allclose(run(path, x=pixels(3), c=True), pixels(3).transpose(0, 3, 1, 2) / -255, atol=1e-6)


def test_every_command_knows_of_pixels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(model_of("g (float[N,3,H,W] x) => (y) { y = Conv(x, w) }", weights={"w": (2, 3, 1, 1)}), "m.onnx")
    Image.fromarray(pixels(3)[0]).save("photo.png")
    flags = "--image-input x=BGRA --input-shape x=1,3,5,6 --image-mean 0.5 --inputs photo.png --verify"
    assert main(["convert", "m.onnx", *flags.split()]) == 0 and main(["inspect", "m.mnn"]) == 0
    assert "uint8 (bgra pixels)  [1,5,6,4]" in capsys.readouterr().out
    assert onnx2mnn.verify("m.onnx", "m.mnn", inputs="photo.png", save_inputs="fed.npz", **BUNDLED).ok
    assert np.array_equal(np.load("fed.npz")["x"][..., 2::-1], pixels(3))
    (back,) = run_onnxruntime(onnx.load(onnx2mnn.to_onnx("m.mnn", "back.onnx").path), [{"x": pixels(4)}])
    np.testing.assert_allclose(back["y"], run("m.mnn", x=pixels(4)), atol=1e-5)
    table = 'image_inputs = { x = "bgra" }\nimage_mean = 0.5\ninput_shapes = { x = [1, 3, 5, 6] }'
    (tmp_path / "all.toml").write_text(f'[[models]]\npath = "m.onnx"\n{table}')
    assert main(["batch", "all.toml", "-o", "out", "--verify"]) == 0
    assert (tmp_path / "out" / "m.mnn").read_bytes() == (tmp_path / "m.mnn").read_bytes()


@pytest.mark.parametrize(
    ("declared", "options", "words"),
    [
        ("float[1,3,4,4]", {"image_inputs": {"x": "yuv"}}, "must be rgb or"),
        ("float[1,3,4,4]", {"image_inputs": {"z": "rgb"}}, "no input named 'z'"),
        ("float[1,3,4,4]", {"image_inputs": {"x": {"format": "rgb", "mean": 1}}}, "no key 'mean'"),
        ("float[1,3,4,4]", {"image_inputs": {"x": "rgb"}, "image_mean": [124, 116, 104]}, "--image-scale 1"),
        ("float[1,7,5,5]", {"image_inputs": {"x": "rgb"}}, "not an image"),
        ("float[1,4,5,5]", {"image_inputs": {"x": "rgb"}}, "alpha channel"),
        ("int32[1,3,5,5]", {"image_inputs": {"x": "rgb"}, "image_std": 2}, "takes integers"),
        ("int8[1,3,5,5]", {"image_inputs": {"x": "rgb"}}, "cannot hold"),
        ("float[1,3,4,4]", {"input_shapes": {"x": [1, 3]}}, "does not fit"),
    ],
)
def test_wrong_usage(tmp_path, declared, options, words):
    with pytest.raises(onnx2mnn.UsageError, match=words):
        onnx2mnn.convert(model_of(f"g ({declared} x) => (y) {{ y = Neg(x) }}"), tmp_path / "m.mnn", **options)
