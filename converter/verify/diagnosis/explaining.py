"""Explains a run whose outputs differ, with the first divergence, the table of nodes and a reproducer."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from contextlib import suppress
from pathlib import Path

from onnx2mnn.converter.accuracy.compare import is_numeric
from onnx2mnn.converter.io.output import write_file
from onnx2mnn.converter.load.cutting import cut_model, list_reads, make_value_infos
from onnx2mnn.converter.runners.models import HalfLoss
from onnx2mnn.converter.samples.given import Sample, write_data_set
from onnx2mnn.converter.verify.diagnosis.causes import Diagnosis, make_divergence
from onnx2mnn.converter.verify.diagnosis.tracing import PairedRun, trace_values
from onnx2mnn.converter.verify.report import RunCheck
from onnx2mnn.converter.verify.running import ModelPair
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.runtime_ref.mnn import RuntimeFault
from onnx2mnn.version import VERSION


def explain(pair: ModelPair, run: PairedRun, data: Sample, checks: Collection[RunCheck]) -> None:
    """Fill in the first divergence and the table of nodes. Trouble in doing so leaves the verdict as it is."""
    report, failed = pair.report, [check for check in checks if check.status == "fail"]
    failing = [check.name for check in failed if check.against != "draws" and check.name in pair.shared_outputs]
    crashed = any(check.against == "run" for check in failed)
    if pair.mnn.hung or any(info.name not in data.feeds for info in pair.mnn.executor.inputs):
        return
    if wrong := next((check for check in failed if check.against == "draws"), None):
        report.first_divergence = make_divergence(pair.onnx.proto.graph, wrong.name, "node", wrong.problem, data.name)
    try:
        if pair.settings.precision == "fp16" and not crashed and not pair.mnn.is_real:
            report.losses = pair.mnn.measure_losses(data.feeds, pair.shared_outputs)
        if not (failing or crashed or pair.settings.all_nodes):
            return
        trace = trace_values(run, pair.tolerance_for)
        report.nodes = trace.rows
        diagnosis = Diagnosis(trace, run, failing, pair.accuracy.rounding)
        losses = report.losses or _simulate_losses(pair, data)
        found = diagnosis.find_divergence(data.name, losses, all(check.excuse for check in failed))
        if found and found.kind == "elusive" and all(check.against == "stored" for check in failed):
            return  # the two models agree, and a warning already says that the stored outputs are the odd ones out
        report.first_divergence = found or report.first_divergence
        if not failed and (row := diagnosis.find_hidden_fault()):
            hidden = "which the outputs do not show on these inputs"
            report.warnings.append(f"{row.node} is off by {row.own_error:.1e}, {hidden}")
        if found and pair.settings.reduce is not None:
            folder = Path(pair.settings.reduce)
            write_reproducer(folder, run, found.value, trace.shared, pair.sources)
            report.reproducer = str(folder)
    except CannotVerifyError as error:
        report.warnings.append(f"the values inside the model could not be examined: {error}")


def _simulate_losses(pair: ModelPair, data: Sample) -> list[HalfLoss]:
    """Return what half precision does to each op, for a run on a device.

    A device does not say where it overflows. The simulation can tell whether the faulty node there does.
    """
    if pair.settings.precision == "fp16" and pair.mnn.is_real:
        with suppress(CannotVerifyError, RuntimeFault):
            return pair.mnn.measure_losses(data.feeds, pair.shared_outputs)
    return []


def write_reproducer(folder: Path, run: PairedRun, value: str, shared: Container[str], sources: Sequence[Path]) -> None:
    """Write the nodes between the `shared` values and `value` as a model, with its real inputs and ONNX's outputs."""
    part = cut_model(run.onnx.proto, [value], shared)
    made = {name for node in part.graph.node for name in node.output}
    read = dict.fromkeys(name for node in part.graph.node for name in list_reads(node))
    names = [name for name in read if name not in made and (name in shared or name in run.feeds)]
    values = run.compute_onnx_values([*names, value])
    if not all(map(is_numeric, values.values())):
        raise CannotVerifyError("the nodes take or give something other than tensors of numbers")
    data = Sample("test_data_set_0", {name: values[name] for name in names}, {value: values[value]})
    for ports, arrays in (part.graph.input, data.feeds), (part.graph.output, data.expected):
        del ports[:]
        ports.extend(make_value_infos(arrays))
    part.producer_name, part.producer_version = "onnx2mnn", VERSION
    write_file(folder / "model.onnx", run.onnx.model.whole(part).SerializeToString(), sources)
    write_data_set(folder / data.name, data, sources)
