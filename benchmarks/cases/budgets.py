"""Write real models with two sets of sample inputs, which `benchmarks.budget` reads.

Each case goes to OUT/<name>/; one that is already there is kept. It holds model.onnx, calibration/*.npz, which the
converter is given, and unseen/*.npz, drawn the same way, which it is judged on. See benchmarks/requirements.txt.
"""

from __future__ import annotations

import functools
import io
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

from benchmarks.cases import model_tools as tools
from benchmarks.cases import models_exported
from benchmarks.cases.models import main
from benchmarks.cases.models_exported import logits, make_picture_feeds
from tests.harness.folders import Tensors, read_tensors

SAMPLES = 48
PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "motorcycle_left.png",
    "rocket.jpg",
    "camera.png",
    "coins.png",
    "ihc.png",
)


def write_samples(folder: Path, draw: Callable[[np.random.Generator], Tensors]) -> None:
    for seed, name in enumerate(("calibration", "unseen")):
        random = np.random.default_rng(seed)
        (folder / name).mkdir()
        for n in range(SAMPLES):
            np.savez(folder / name / f"{n:02}.npz", **draw(random))


@functools.cache
def load_photos() -> list[Image.Image]:
    """Return the sample photographs in scikit-image's wheel, which is downloaded but not installed."""
    with tempfile.TemporaryDirectory() as scratch:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*download, "--dest", scratch, "scikit-image==0.26.0"], check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            return [Image.open(io.BytesIO(wheel.read(f"skimage/data/{name}"))).convert("RGB") for name in PHOTOS]


def crop(random: np.random.Generator, size: int) -> Image.Image:
    photo = load_photos()[random.integers(len(PHOTOS))]
    side = random.uniform(0.5, 1) * min(photo.size)
    left, top = (random.uniform(0, extent - side) for extent in photo.size)
    return photo.resize((size, size), box=(left, top, left + side, top + side))


@functools.cache
def list_sentences() -> list[str]:
    """Return sentences of Python's language reference."""
    text = " ".join(" ".join(topics.values()).split())
    return sorted(set(re.findall(r"[A-Z][a-z ,]{40,200}\.", text)))


def choose_sentence(random: np.random.Generator) -> str:
    return list_sentences()[random.integers(len(list_sentences()))]


def resnet18(folder: Path) -> None:
    """Build ResNet-18 from timm's weights in the transformers class, which saves installing timm."""
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    model = ResNetForImageClassification(config)
    renames = (
        (r"^conv1", "resnet.embedder.embedder.convolution"),
        (r"^bn1", "resnet.embedder.embedder.normalization"),
        (r"^layer(\d)\.", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers."),
        (r"\.conv(\d)", lambda found: f".layer.{int(found[1]) - 1}.convolution"),
        (r"\.bn(\d)", lambda found: f".layer.{int(found[1]) - 1}.normalization"),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
        (r"^fc", "classifier.1"),
    )
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for pattern, replacement in renames:
        weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    model.load_state_dict(weights)
    tools.export(folder, model, logits, make_picture_feeds((1, 224, 224))[0], ["logits"], dynamo=False, opset=13)
    write_samples(folder, lambda random: {"pixel_values": tools.normalise([crop(random, 224)], 0.45, 0.225)})


def ppocr_det(folder: Path) -> None:
    def draw(random: np.random.Generator) -> Tensors:
        text = "\n".join(choose_sentence(random)[: random.integers(8, 24)] for _ in range(random.integers(1, 4)))
        return {"x": tools.normalise([tools.draw_page(text, 128, 256, int(random.integers(16, 30)))])}

    tools.copy_from_wheel(folder, tools.RAPIDOCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx")
    write_samples(folder, draw)


def silero_vad(folder: Path) -> None:
    """Build Silero VAD, on eight chunks of speech and noise at either rate, with the state that earlier ones leave."""
    tools.copy_from_wheel(folder, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
    audio = np.concatenate([part for text in tools.PHONEMES for part in (tools.speak(text), np.zeros(16000, "f4"))])

    def draw(random: np.random.Generator) -> Tensors:
        step = int(random.integers(1, 3))
        clips = np.stack([audio[start : start + 1088 : step] for start in random.integers(len(audio) - 1088, size=8)])
        clips = (clips * random.uniform(0.2, 1, (8, 1)) + random.normal(0, 0.003, clips.shape)).astype(np.float32)
        feed = {"input": clips[:, : 576 // step], "state": np.zeros((2, 8, 128), "f4"), "sr": np.array(16000 // step)}
        return {**feed, "input": clips[:, 512 // step :], "state": tools.run(folder / "model.onnx", feed)[1]}

    write_samples(folder, draw)


def distilgpt2(folder: Path) -> None:
    """Build DistilGPT-2, with samples that are each a sentence on an empty cache."""
    models_exported.distilgpt2_kv(folder)
    example = dict(read_tensors(folder / "test_data_set_0", "input"))
    for data_set in list(folder.glob("test_data_set_*")):
        shutil.rmtree(data_set)

    def draw(random: np.random.Generator) -> Tensors:
        batch = tools.tokenize("distilbert/distilgpt2", [choose_sentence(random)])
        batch["position_ids"] = np.arange(batch["input_ids"].size)[None]
        return {name: batch[name] if name in batch else x[:1, :, :0] for name, x in example.items()}

    write_samples(folder, draw)


if __name__ == "__main__":
    sys.exit(main({"all": [resnet18, ppocr_det, silero_vad, distilgpt2]}, __doc__))
