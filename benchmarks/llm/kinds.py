"""Measure the folder of an embedding model or of a vision-language model beside those from MNN's own exporter.

Each folder gets the check of `onnx2mnn llm --verify`, on the real engine and against the source on ONNX Runtime.
"""

import argparse
import functools
import tempfile
from pathlib import Path

from onnx2mnn.converter.llm.api import write_llm
from onnx2mnn.converter.providers.loading import Providers
from onnx2mnn.transforms.ir.context import ignore_progress

PEERS_NOTES = ".mnn.json", "export_args.json"
"""The ends of the names of the files that only describe an export."""


def print_row(name, folder, verify):
    found = verify(folder, ignore_progress)
    size = sum(path.stat().st_size for path in folder.iterdir() if not path.name.endswith(PEERS_NOTES)) / 2**20
    figures = {"error": found.error, "KL divergence": found.kl_divergence}
    cells = [f"{label} {value:.2g}" for label, value in figures.items() if value is not None]
    print(f"{name}: {size:.1f} MiB", *cells, *found.failures[:2], sep="; ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--weight-bits", type=int, default=8)
    parser.add_argument("--peer", type=Path, action="append", default=[], help="a folder from MNN's own exporter")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = options.source, Path(scratch, "ours"), None, Providers(), True, ignore_progress
        done, check = write_llm(*arguments, weight_bits=options.weight_bits)
        verify = functools.partial(check.func, *check.args[:-1])  # the last argument is the folder
        print_row("ours", done.path, verify)
        for folder in options.peer:
            print_row(str(folder), folder, verify)


if __name__ == "__main__":
    main()
