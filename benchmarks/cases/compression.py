"""Write the models on which `benchmarks.compression` is measured, as `benchmarks.cases.models` writes its own."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks.cases.model_tools import PHONEMES, export, speak
from benchmarks.cases.models import main
from benchmarks.cases.models_exported import logits, resnet50
from benchmarks.cases.models_published import minilm, ppocr_rec
from tests.harness.folders import record


def wav2vec2(folder: Path) -> None:
    """Build a speech recogniser that takes raw audio, and run it on synthesised sentences."""
    from transformers import AutoModelForCTC

    feeds = []
    for sound in map(speak, PHONEMES):
        centred = sound - sound.mean()
        feeds.append({"audio": centred.reshape(1, -1) / centred.std()})
    model = AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    export(folder, model, logits, feeds[0], ["logits"], dynamo=False, opset=17, axes={"audio": {1: "length"}})
    record(folder, feeds)


if __name__ == "__main__":
    sys.exit(main({"all": [minilm, resnet50, ppocr_rec, wav2vec2]}, __doc__))
