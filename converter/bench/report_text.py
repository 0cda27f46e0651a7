"""Formats a benchmark as text for a terminal. The HTML page has the same cells."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx2mnn.converter.bench.report import Benchmark, NodeTime
from onnx2mnn.converter.reports.text import format_names, format_shape, format_table
from onnx2mnn.errors import printable

MODEL_COLUMNS = "model", "median ms", "ratio", "p10 ms", "p90 ms", "calls", "load ms", "first call ms", "peak MiB"
OP_COLUMNS = "op type", "ms", "share", "calls"
NODE_COLUMNS = "node", "ms", "share", "copies ms", "ops"
_ENGINES = {"mnn": "MNN", "onnxruntime": "ONNX Runtime"}
_MOST_ROWS = 10


def format_lines(first: Benchmark) -> Iterator[str]:
    results = [first, *first.others]
    yield from format_table(describe_setup(first))
    yield ""
    yield from format_table([MODEL_COLUMNS, *map(format_model_cells, results)])
    for result in results:
        yield from ("", printable(result.model)) if result.nodes or result.notes else ()
        if result.nodes:
            slowest = sorted(result.nodes, key=lambda row: -row.ms)[:_MOST_ROWS]
            yield from format_table([OP_COLUMNS, *format_op_cells(result)[:_MOST_ROWS]])
            yield ""
            yield from format_table([NODE_COLUMNS, *format_node_cells(result, slowest)])
            yield f"  {format_total(result)}" + "; --json and --html have every node" * (len(result.nodes) > _MOST_ROWS)
        yield from (printable(f"  note: {note}") for note in result.notes)


def describe_setup(first: Benchmark) -> list[tuple[str, str]]:
    """Return rows that say which engines ran, on which CPU, and on what inputs."""
    engines = dict.fromkeys(
        f"{_ENGINES[result.engine.name]} {result.engine.version}"
        + " in half precision" * (result.precision == "fp16")
        + f" on {result.backend}" * (result.backend != "cpu")
        for result in (first, *first.others)
    )
    inputs = format_names([f"{name} {format_shape(shape)}" for name, shape in first.input_shapes.items()]) or "none"
    return [("engines", ", ".join(engines)), ("cpu", first.cpu), ("threads", str(first.threads)), ("inputs", inputs)]


def format_ms(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:.1f}" if ms >= 10 else f"{ms:.2f}" if ms >= 1 else f"{ms:.3f}"


def format_model_cells(result: Benchmark) -> list[str]:
    median, low, high, load, first = map(
        format_ms, (result.latency_ms, result.p10_ms, result.p90_ms, result.load_ms, result.first_call_ms)
    )
    memory = f"{result.peak_memory_bytes / 2**20:.0f}"
    return [result.model, median, f"{result.ratio:.2f}", low, high, str(result.calls), load, first, memory]


def sum_ms(result: Benchmark) -> float:
    return sum(row.ms for row in result.op_types)


def format_total(result: Benchmark) -> str:
    return f"all nodes together take {format_ms(sum_ms(result))} ms"


def format_op_cells(result: Benchmark) -> list[list[str]]:
    return [[row.type, format_ms(row.ms), _format_share(row.ms, result), str(row.calls)] for row in result.op_types]


def format_node_cells(result: Benchmark, rows: Sequence[NodeTime]) -> list[list[str]]:
    return [
        [row.node, format_ms(row.ms), _format_share(row.ms, result), format_ms(row.copy_ms), ", ".join(row.ops)]
        for row in rows
    ]


def _format_share(ms: float, result: Benchmark) -> str:
    return f"{ms / (sum_ms(result) or 1):.1%}"
