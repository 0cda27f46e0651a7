"""Images and sounds as samples."""

import random
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

from onnx2mnn import BadFileError, UsageError, limits
from onnx2mnn.converter.samples.loader import SampleLoader
from onnx2mnn.converter.samples.settings import parse_sample_settings
from onnx2mnn.converter.samples.sizes import InputSpec

soundfile, Image = pytest.importorskip("soundfile"), pytest.importorskip("PIL.Image")

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
CHW = RGB.transpose(2, 0, 1)
WAVE = np.arange(-10, 10).reshape(10, 2) / 16


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(RGB).save("a.png")
    soundfile.write("a.wav", WAVE, 8000)


def loader(path, dims, dtype="float32", **options):
    return SampleLoader(parse_sample_settings({"inputs": path, **options}), [InputSpec("x", np.dtype(dtype), dims)], [])


def load(path, dims, dtype="float32", **options):
    (sample,) = loader(path, dims, dtype, **options)
    assert sample.feeds["x"].dtype == dtype
    return sample.feeds["x"]


def assert_close(got, want):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    ("dims", "want"),
    [
        ([1, 3, 6, 8], CHW[None]),
        (["n", 3, "h", "w"], CHW[None]),
        ([None] * 4, CHW[None]),
        (None, CHW[None]),
        ([2, 3, 6, 8], [CHW, CHW]),
        ([3, 6, 8], CHW),
        (["n", "views", 3, 6, 8], CHW[None, None]),
        (["n", 6, 8, 3], RGB[None]),
        (["n", "h", "w", "channels"], RGB[None]),
        (["h", "w", 3], RGB),
    ],
)
def test_the_layout_follows_the_input(dims, want):
    assert_close(load("a.png", dims), np.divide(want, 255))


@pytest.mark.parametrize(
    ("dims", "options", "shape"),
    [
        ([1, 3, 5, 7], {}, (1, 3, 5, 7)),
        ([1, 4, "w", 3], {}, (1, 4, 5, 3)),
        ([1, 3, 12, "w"], {}, (1, 3, 12, 16)),
        ([1, "h", 16, 3], {}, (1, 12, 16, 3)),
        ([1, 3, "h", "w"], {"image_size": 32}, (1, 3, 32, 32)),
        ([1, 3, 10, "w"], {"image_size": (10, 20)}, (1, 3, 10, 20)),
        ([None] * 4, {"image_layout": "nhwc"}, (1, 6, 8, 3)),
    ],
)
def test_sizes(dims, options, shape):
    assert load("a.png", dims, **options).shape == shape


def test_scale_mean_deviation_and_order():
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
    samples = loader("a.png", [1, 3, 4, 5], image_mean=mean, image_std=np.array(std), channel_order="bgr")
    small = np.asarray(Image.fromarray(RGB).resize((5, 4), Image.Resampling.BILINEAR))
    assert_close(next(iter(samples)).feeds["x"][0], ((small[..., ::-1] / 255 - mean) / std).transpose(2, 0, 1))
    formula = "(pixel / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.25]"
    assert samples.preparation == [f"images for x: resized to 4 by 5 (bilinear), BGR, {formula}, NCHW"]
    assert_close(load("a.png", [6, 8, 3], image_scale=1, image_mean=127.5, image_std=128), (RGB - 127.5) / 128)


def test_an_integer_input_gets_the_pixels():
    assert_close(load("a.png", [6, 8, 3], "uint8"), RGB)
    assert_close(load("a.png", [6, 8, 3], "int8", image_mean=128), RGB - 128.0)


def test_grey_alpha_palettes_and_sixteen_bits():
    grey = np.asarray(Image.fromarray(RGB).convert("L"))
    for dims in [1, 1, 6, 8], [1, 6, 8, 1], ["n", 6, 8], [6, 8]:
        assert_close(load("a.png", dims).reshape(6, 8), grey / 255)
    Image.fromarray(grey).save("grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    for path in "grey.png", "deep.png":
        assert_close(load(path, [3, 6, 8]), np.stack([grey] * 3) / 255)
    Image.fromarray(rgba := np.dstack([RGB, grey // 128])).save("alpha.png")
    assert_close(load("alpha.png", [6, 8, 4]), rgba / 255)
    assert_close(load("alpha.png", [3, 5, 5]), load("a.png", [3, 5, 5]))
    assert_close(load("a.png", [4, 6, 8])[3], np.ones((6, 8)))
    (palette := Image.fromarray(RGB).quantize(64)).save("palette.png", transparency=bytes(range(64)))
    assert_close(load("palette.png", [6, 8, 3]), np.asarray(palette.convert("RGB")) / 255)
    Image.fromarray(RGB).convert("CMYK").save("print.tif")
    assert_close(load("print.tif", [6, 8, 3]), RGB / 255)


@pytest.mark.parametrize("name", ["turned.png", "turned.tiff", "turned.webp"])
def test_an_image_is_turned_upright(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(name, exif=exif, lossless=True)
    assert_close(load(name, ["h", "w", 3]), RGB / 255)


@pytest.mark.parametrize(
    ("path", "dims", "options", "message"),
    [
        ("a.png", [1, 784], {}, r"a.png: an image of the shape \[6, 8, 3\] does not fit input 'x'.* \[1, 784\]"),
        ("a.png", [1, 64, 8, 8], {}, r"does not fit input 'x'"),
        ("a.png", [1, 3, 8, 8], {"image_layout": "nhwc"}, r"does not fit input 'x'"),
        ("a.png", [1, 3, 8, 8], {"image_size": 9}, r"image_size \[9\] does not fit"),
        ("a.png", [1, 1, 8, 8], {"image_mean": [0, 0, 0]}, "image_mean has 3 values"),
        ("a.png", [1, 3, 8, 8], {"image_mean": [124, 116, 104]}, "give --image-scale 1"),
        ("a.png", [1, 3, 8, 8], {"image_std": 0}, "image_std must be a positive number"),
        ("a.png", [1, 3, 8, 8], {"image_mean": "0.5"}, "image_mean must be a number"),
        ("a.png", [1, 3, 8, 8], {"dtype": "int8"}, "do not fit its type, int8"),
        (None, [1, 3, 8, 8], {"channel_order": "bgr"}, "channel_order is for image files"),
        ("a.wav", [1, 80, 3000], {}, r"a.wav: a sound of the shape \[10, 2\] does not fit input 'x'.* \[1, 80, 3000\]"),
        ("a.wav", ["n", "t", 80], {}, "does not fit input 'x'"),
        ("a.wav", ["n", "t"], {"dtype": "int64"}, "does not fit input 'x', which is int64"),
    ],
)
def test_what_does_not_fit(path, dims, options, message):
    with pytest.raises(UsageError, match=message):
        load(path, dims, **options)


@pytest.mark.parametrize(
    ("dims", "want"),
    [
        (["t"], WAVE.mean(1)),
        ([1, "t"], [WAVE.mean(1)]),
        (["n", 1, "t"], [[WAVE.mean(1)]]),
        (["n", 2, "t"], [WAVE.T]),
        (["n", "t", 2], [WAVE]),
        ([1, 4], [WAVE.mean(1)[:4]]),
        ([1, 12], [[*WAVE.mean(1), 0, 0]]),
    ],
)
def test_a_sound_follows_the_input(dims, want):
    assert_close(load("a.wav", dims), want)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT"])
def test_every_depth_of_sound_gives_the_same_values(subtype):
    soundfile.write("B.WAV", WAVE[:, 0], 44100, subtype)
    assert_close(load("B.WAV", ["t"]), WAVE[:, 0])
    assert_close(load("B.WAV", ["t"], "int16"), WAVE[:, 0] * 32768)


def test_the_preparation_of_sound_is_stated():
    list(samples := loader("a.wav", [1, 12]))
    steps = "at its own 8000 Hz, mixed down to mono, cut, or padded with silence, to 12 samples, from -1 to 1"
    assert samples.preparation == [f"sounds for x: {steps}"]


@pytest.mark.parametrize(
    ("module", "path", "package"), [("PIL.Image", "a.png", "pillow"), ("soundfile", "a.wav", "soundfile")]
)
def test_a_missing_library_is_named(monkeypatch, module, path, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"needs {package} .*pip install {package}$"):
        load(path, None)


def test_limits_come_before_decoding(monkeypatch):
    with pytest.raises(BadFileError, match="the limit is 1024 MiB"):
        load("a.png", [3, "h", "w"], image_size=10**6)
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 47)
    with pytest.raises(BadFileError, match="more than 47 pixels"):
        load("a.png", None)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.gif", "a.wav"])
def test_damage_gives_only_our_own_errors(name):
    if name in ("a.jpg", "a.gif"):
        Image.fromarray(RGB).save(name)
    whole, rng, refused = Path(name).read_bytes(), random.Random(0), 0
    for _ in range(60):
        data = bytearray(whole[: rng.choice([len(whole), rng.randint(1, len(whole))])])
        data[rng.randrange(len(data))] = rng.randrange(256)
        Path(name).write_bytes(data)
        try:
            load(name, [1, 8] if name == "a.wav" else [3, 8, 8])
        except BadFileError as error:
            refused += name in str(error)
    assert refused > 10


GREY = np.linspace(0, 1, 48, dtype=np.float32).reshape(6, 8)


@pytest.mark.parametrize(
    ("pixels", "tags", "want"),
    [
        (GREY, {}, GREY),
        (np.rint(GREY * 65535).astype("u2"), {}, GREY),
        (np.rint(GREY * 65535).astype("u2"), {262: 0}, 1 - GREY),
    ],
)
def test_deep_grey_tiffs(pixels, tags, want):
    Image.fromarray(pixels).save("a.tif", tiffinfo=tags)
    assert_close(load("a.tif", [6, 8]), want)


@pytest.mark.parametrize(("pixels", "words"), [(GREY * 300, "not all from 0 to 1"), (GREY.astype("i4"), "32-bit")])
def test_a_tiff_that_does_not_say_what_is_white_is_refused(pixels, words):
    Image.fromarray(pixels).save("a.tif")
    with pytest.raises(BadFileError, match=words):
        load("a.tif", [6, 8])


def test_a_tiff_of_twelve_bits():
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    Path("a.tif").write_bytes(b"II*\0\x0c\0\0\0\xff\xf8\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4))
    assert_close(load("a.tif", [1, 1, 1, 2]), [[[[1, 2048 / 4095]]]])


def test_a_mistyped_exif_tag_does_not_keep_a_photo_from_being_turned():
    entries = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 4, b"abc")  # a resolution as text
    Image.fromarray(RGB).save("a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4))
    assert load("a.jpg", [1, 3, "h", "w"]).shape == (1, 3, 8, 6)


@pytest.mark.parametrize("name", ["a.HEIC", "renamed.jpg"])
def test_a_heic_file_is_named_as_such(name):
    Path(name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(BadFileError, match="HEIC or AVIF"):
        load(name, [1, 3, 6, 8])


def test_a_flac_that_states_no_length():
    soundfile.write("a.flac", WAVE[:, 0], 8000)
    data = bytearray(Path("a.flac").read_bytes())
    data[22:26] = bytes(4)
    Path("a.flac").write_bytes(data)
    assert_close(load("a.flac", ["t"]), WAVE[:, 0])


def test_a_mask_beside_an_image_is_filled_in():
    specs = [
        InputSpec("pixels", np.dtype("f4"), ["n", 3, "h", "w"]),
        InputSpec("pixel_mask", np.dtype("i8"), ["n", "h", "w"]),
    ]
    (sample,) = samples = SampleLoader(parse_sample_settings({"inputs": "a.png"}), specs, [])
    assert sample.feeds["pixel_mask"].tolist() == np.ones((1, 6, 8)).tolist()
    assert "pixel_mask is not in every sample, and is then filled with 1" in samples.preparation
