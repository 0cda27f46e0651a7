"""Measure the peak memory and time of `onnx2mnn verify` on a folder of few images, and on one of many.

The model takes 224 by 224 pixels, so each sample is 588 KiB as an input. The peak is that of the largest process.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import onnx
from PIL import Image

import onnx2mnn
from benchmarks.race import time_process

MODEL = '<ir_version: 9, opset_import: ["": 18]> g (float[1,3,224,224] x) => (y) { y = GlobalMaxPool(x) }'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[10, 10_000])
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(onnx.parser.parse_model(MODEL), model := Path(folder, "model.onnx"))
            for k in range(count):
                Image.new("RGB", (64, 48), (k % 256, k // 256 % 256, 99)).save(Path(folder, f"{k}.jpg"))
            files = [str(model), str(onnx2mnn.convert(model).path), "--inputs", folder]
            seconds, peak = time_process([sys.executable, "-m", "onnx2mnn", "verify", *files], Path(folder))
            if "Command" in (usage := Path(folder, "usage").read_text()):  # how `time` reports a status or a signal
                sys.exit(usage)
        print(f"{count:6} images: {peak:.0f} MiB, {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
