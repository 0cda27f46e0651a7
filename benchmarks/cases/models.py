"""Write real, published models as cases, with realistic inputs and ONNX Runtime's outputs.

Each case goes to OUT/<name>/; one that is already there is kept. A NAME is a case or a tier:

  ready     ONNX files as their makers publish them, on huggingface.co or in a wheel
  exported  models exported here from their weights; needs torch and transformers

A model with dynamic shapes gets two data sets of different shapes. See benchmarks/requirements.txt.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks.cases.models_exported import (
    distilgpt2_kv,
    mobilenet_se,
    resnet50,
    resnet50_qdq,
    smollm2_kv,
    vit_base,
    whisper_decoder,
    whisper_encoder,
)
from benchmarks.cases.models_published import (
    kokoro,
    kokoro_encoder,
    magika,
    minilm,
    minilm_fp16,
    minilm_fused,
    minilm_int4,
    minilm_int8,
    piper_ljspeech,
    ppocr_cls,
    ppocr_det,
    ppocr_rec,
    silero_vad,
)

Builder = Callable[[Path], None]

TIERS: dict[str, list[Builder]] = {
    "ready": [
        *(minilm, minilm_fp16, minilm_int8, minilm_fused, minilm_int4),
        *(piper_ljspeech, kokoro, kokoro_encoder, silero_vad, ppocr_det, ppocr_cls, ppocr_rec, magika),
    ],
    "exported": [
        resnet50,
        resnet50_qdq,
        mobilenet_se,
        vit_base,
        distilgpt2_kv,
        smollm2_kv,
        whisper_encoder,
        whisper_decoder,
    ],
}


def build(builder: Builder, folder: Path) -> None:
    """Build aside and then move into place, so that a folder that exists is a whole case."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".building-") as scratch:
        draft = Path(scratch, folder.name)
        draft.mkdir()
        builder(draft)
        draft.rename(folder)


def main(tiers: Mapping[str, Sequence[Builder]], description: str | None) -> int:
    groups = {**tiers, **{builder.__name__: [builder] for tier in tiers.values() for builder in tier}}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(groups)} (default: all)")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in groups]:
        parser.error(f"no such case or tier: {', '.join(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for builder in (builder for name in options.names or tiers for builder in groups[name]):
        folder, start = options.out / builder.__name__, time.monotonic()
        if folder.exists():
            print(f"kept   {folder.name}", flush=True)
            continue
        try:
            build(builder, folder)
        except Exception:  # one model that cannot be fetched should not cost the others
            traceback.print_exc()
            failed.append(folder.name)
        else:
            print(f"built  {folder.name} in {time.monotonic() - start:.0f} s", flush=True)
    if failed:
        print(f"failed {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(TIERS, __doc__))
