"""Write three more real models as cases, of kinds that `models` lacks. See benchmarks/requirements.txt."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

from benchmarks.cases.model_tools import SENTENCES, copy_from_wheel, draw_scenes, export, normalise, tokenize
from benchmarks.cases.models import main
from tests.harness.folders import record


def yolov8(folder: Path) -> None:
    """Build NudeNet's YOLOv8n, with a dynamic batch, height and width."""
    copy_from_wheel(folder, "nudenet==3.4.2", "nudenet/320n.onnx")
    record(folder, [{"images": normalise(draw_scenes(*size, seed=3), 0, 1)} for size in ((1, 320, 320), (2, 256, 384))])


def basic_pitch(folder: Path) -> None:
    """Build Spotify's pitch detector, which has a constant-Q transform inside the graph."""
    copy_from_wheel(folder, "basic-pitch==0.4.0", "basic_pitch/saved_models/icassp_2022/nmp.onnx")
    seconds, random = np.arange(43844) / 22050, np.random.default_rng(0)

    def pluck(*notes: int) -> np.ndarray:
        """Return these MIDI notes over a microphone's hiss."""
        pitches = [440 * 2 ** ((note - 69) / 12) for note in notes]
        tone = sum(np.sin(2 * np.pi * pitch * k * seconds) / k**2 for pitch in pitches for k in range(1, 5))
        return (0.2 * tone * np.exp(-2 * seconds) + random.normal(0, 3e-3, seconds.size)).astype(np.float32)

    batches = [pluck(60, 64, 67)], [pluck(57), pluck(62, 69)]
    record(folder, [{"serving_default_input_2:0": np.stack(batch)[..., None]} for batch in batches])


def t5_encoder(folder: Path) -> None:
    from transformers import T5EncoderModel

    repo = "google-t5/t5-small"
    feeds = [tokenize(repo, SENTENCES[2:]), tokenize(repo, SENTENCES[:2])]
    axes = {name: {0: "batch", 1: "sequence"} for name in feeds[0]}
    model, outputs = T5EncoderModel.from_pretrained(repo), ["last_hidden_state"]
    export(folder, model, lambda t5, ids, mask: t5(ids, mask)[0], feeds[1], outputs, dynamo=False, opset=17, axes=axes)
    record(folder, feeds)


if __name__ == "__main__":
    sys.exit(main({"ready": [yolov8, basic_pitch], "exported": [t5_encoder]}, __doc__))
