"""Measure `onnx2mnn llm` on one source folder, beside the plain graph that `onnx2mnn convert` writes for it.

Everything runs on one thread, and times are CPU time. The text is Python's language reference: the weights are
rounded on its end, and judged on its start. Memory is read from /proc, so this needs Linux, and GNU time.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from onnx2mnn.converter.accuracy.metrics import measure_logits
from onnx2mnn.converter.llm.source import read_source
from onnx2mnn.converter.llm.verification.reference import OnnxReference
from onnx2mnn.converter.providers.loading import Providers

CONTEXT, TIMED, PROMPT, SCORED = 1024, 48, 32, 480
TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
COMMANDS = (
    *("convert --weight-bits 4 --weight-block 32", "llm", "llm --weight-bits 8"),
    *("llm --weight-bits 4 --no-calibrate", "llm --weight-bits 4", "llm --weight-bits 4 --inputs"),
)


def convert(*arguments):
    """Run a command, and return the seconds and the MiB that it takes.

    Our own child would inherit this process's peak.
    """
    command = ["/usr/bin/time", "-f", "%U %S %M", sys.executable, "-m", "onnx2mnn", *map(str, arguments)]
    user, system, peak = subprocess.run(command, capture_output=True, check=True).stderr.split()[-3:]
    return float(user) + float(system), int(peak) / 1024


def load_engine(folder, _source):
    import MNN.llm

    engine = MNN.llm.create(str(folder / "config.json"))
    engine.set_config({"thread_num": 1})
    engine.load()
    return engine.forward


def load_graph(folder, source):
    """Load the plain graph on the Module API under Memory_Low, and return a function that feeds its cache back."""
    import MNN
    import MNN.expr as F

    path, sizes = str(folder / "model.mnn"), read_source(source).sizes
    manager = MNN.nn.create_runtime_manager(({"backend": 0, "numThread": 1, "memory": 2},))
    names = MNN.nn.load_module_from_file(path, [], [], runtime_manager=manager).get_info()["inputNames"]
    pasts = [name for name in names if name.startswith("past_key_values")]
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
    module = MNN.nn.load_module_from_file(path, names, outputs, runtime_manager=manager)
    feeds = {name: F.placeholder([1, sizes.cache_heads, 0, sizes.head_width], F.NCHW, F.float) for name in pasts}

    def forward(ids, _keep=manager):
        seen = feeds[pasts[0]].shape[2]
        rows = {"input_ids": ids, "attention_mask": [1] * (seen + len(ids))}
        rows["position_ids"] = list(range(seen, seen + len(ids)))
        feeds.update({name: F.const(row, [1, len(row)], F.NCHW, F.int) for name, row in rows.items()})
        logits, *presents = module.forward([feeds[name] for name in names])
        feeds.update(zip(pasts, presents))
        return logits

    return forward


def read_memory(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def measure_speed(runner, folder, source, ids):
    """Return the tokens a second in the prompt and after it, and the MiB that the model adds at most."""
    import MNN.llm  # noqa: F401  (the library is not the model's doing)

    before, forward, times = read_memory("VmRSS"), runner(folder, source), []
    for call in [ids[:-TIMED], *([token] for token in ids[-TIMED:])]:
        start = time.process_time()
        forward(call)
        times.append(time.process_time() - start)
    return (len(ids) - TIMED) / times[0], 1 / statistics.median(times[1:]), read_memory("VmHWM") - before


def compute_logits(runner, folder, source, calls):
    forward = runner(folder, source)
    return np.stack([np.array(forward(call).read())[0, -1] for call in calls])


def call_in_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--peer", type=Path, help="a folder from MNN's own exporter, to measure too")
    parser.add_argument("--command", action="append", help="measure this row in place of the usual ones")
    options = parser.parse_args()
    source = options.source
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    given = read_source(source)
    ids = given.tokenizer.encode(TEXT[:20_000]).ids
    calls = [ids[:PROMPT], *([token] for token in ids[PROMPT : PROMPT + SCORED - 1])]
    with OnnxReference(given.model, Providers()) as reference:
        wanted = np.stack(list(reference.decode(given.sizes, calls)))
    print("| Written by | MiB | KL | Top-1 | Prefill | Decode | Peak MiB | To convert |")

    def print_row(name, runner, folder, cost=""):
        setup = runner, folder, source
        _, divergence, agreement = measure_logits(call_in_new_process(compute_logits, *setup, calls), wanted)
        prefill, decode, peak = call_in_new_process(measure_speed, *setup, ids[:CONTEXT])
        size = sum(path.stat().st_size for path in folder.iterdir() if path.name != "llm.mnn.json") / 2**20
        cells = name, f"{size:.0f}", f"{divergence:.3f}", f"{agreement:.0%}", f"{prefill:.0f}", f"{decode:.0f}"
        print(f"| {' | '.join(cells)} | {peak:.0f} | {cost} |", flush=True)

    if options.peer:
        print_row("MNN's exporter", load_engine, options.peer)
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text.txt")).write_text(TEXT[-16_000:], "utf-8")
        for index, command in enumerate(options.command or COMMANDS):
            folder, words = Path(scratch, str(index)), [*command.split(), *[text] * command.endswith("--inputs")]
            plain = command.startswith("convert")
            seconds, memory = convert(
                *words, *([given.model, "-o", folder / "model.mnn"] if plain else [source, "-o", folder])
            )
            print_row(
                f"`{command}`", load_graph if plain else load_engine, folder, f"{seconds:.0f} s, {memory:.0f} MiB"
            )


if __name__ == "__main__":
    main()
