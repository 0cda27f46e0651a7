"""Accepts the command line of MNN's own converter: `onnx2mnn -f ONNX --modelFile a.onnx --MNNModel a.mnn`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from onnx2mnn.converter.cli.mnnconvert_flags import FLAGS, describe_flag, parse
from onnx2mnn.converter.cli.terminal import echo, show_conversion
from onnx2mnn.converter.io.paths import as_output_file
from onnx2mnn.errors import RefusedError, UsageError, printable
from onnx2mnn.option import need
from onnx2mnn.version import VERSION

_DEFAULT_THRESHOLD = 0.01
_NEEDS = {
    "thredhold": "testdir",
    **dict.fromkeys(("weightQuantBlock", "weightQuantAsymmetric", "weightQuantScaleBit", "hqq"), "weightQuantBits"),
}


def mnnconvert(words: Sequence[str]) -> int:
    given = parse(words)
    need("debug" not in given, "--debug takes no value; write it alone")
    if "help" in given or "version" in given:
        echo(_format_help() if "help" in given else f"onnx2mnn {VERSION}")
        return 0
    providers = given.get("provider") or list(filter(None, os.environ.get("ONNX2MNN_PROVIDER", "").split(os.pathsep)))
    if _require_flag(given, "framework") == "MNN":
        if "info" not in given or given.keys() - {"framework", "modelFile", "info"}:
            raise UsageError("-f MNN takes only --modelFile and --info; to change a file, convert its ONNX model again")
        echo("\n".join(_describe_file(Path(_require_flag(given, "modelFile")))))
        return 0
    if "OP" in given:
        if others := given.keys() - {"framework", "OP", "provider"}:
            raise UsageError(f"--OP only lists the operators; leave out either it or --{min(others)}")
        echo(_list_operators(providers))
        return 0
    model = Path(_require_flag(given, "modelFile"))
    output = as_output_file(_require_flag(given, "MNNModel"), "--MNNModel")
    _convert(model, output, given, providers)
    if "info" in given:
        echo("\n".join(_describe_file(output)))
    return _test(model, output, given, providers) if "testdir" in given else 0


def _require_flag(given: Mapping[str, Any], name: str) -> str:
    need(given.get(name), f"--{name} is missing; the form is: onnx2mnn -f ONNX --modelFile a.onnx --MNNModel a.mnn")
    return str(given[name])


def _convert(model: Path, output: Path, given: Mapping[str, Any], providers: Sequence[str]) -> None:
    from onnx2mnn.converter import api
    from onnx2mnn.converter.cli.mnnconvert_shapes import find_fixed_shapes
    from onnx2mnn.converter.io.output import check_output

    check_output(output, [Path(path) for path in [given.get("inputConfigFile")] if path])
    bits = given.get("weightQuantBits") or None
    if bits and "fp16" in given:
        raise UsageError("--fp16 and --weightQuantBits are two ways to store the same weights; choose one")
    if "testdir" in given and not os.path.isdir(given["testdir"]):
        raise UsageError(printable(f"--testdir {given['testdir']} is not a folder; check the path"))
    for name, needed in _NEEDS.items():
        if name in given and not given.get(needed):
            echo(f"note: --{name} has no effect without --{needed}", err=True)
    shapes = find_fixed_shapes(model, given.get("inputConfigFile"), given.get("batch", 0), "saveStaticModel" in given)
    for name, shape in shapes.items():
        echo(printable(f"note: the input {name} is fixed at {shape}; do not resize it to other sizes"), err=True)
    try:
        done = api.convert(
            model,
            output,
            providers=providers,
            input_shapes=shapes,
            fast_math=bool(given.get("useGeluApproximation")),
            fp16="fp16" in given,
            weight_bits=bits,
            weight_block=(bits and given.get("weightQuantBlock")) or None,
            external_weights="saveExternalData" in given,
            target_version=str(given["targetVersion"]) if "targetVersion" in given else None,
            static="saveStaticModel" in given,
            biz_code=given.get("bizCode", "MNNTest"),
        )
    except RefusedError as refused:
        if "allowCustomOp" in given and any(problem.reason == "unknown-operator" for problem in refused.problems):
            remedy = "--allowCustomOp cannot guess what an operator gives; use a --provider that calls extra_op"
            raise UsageError(f"{refused}\n{remedy}") from refused
        raise
    show_conversion(done)
    echo("Converted Success!")  # scripts look for MNNConvert's words, since its status is always 0


def _test(model: Path, output: Path, given: Mapping[str, Any], providers: Sequence[str]) -> int:
    from onnx2mnn.converter.cli.verify import run_and_show

    options, passed = {"inputs": Path(given["testdir"]), "providers": providers}, False
    try:
        report = run_and_show(model, output, options, share=given.get("thredhold", _DEFAULT_THRESHOLD))
        passed = report.ok
    finally:
        echo("TEST_SUCCESS" if passed else "TESTERROR")
    return report.exit_status


def _describe_file(path: Path) -> Iterator[str]:
    """Describe a .mnn file in MNNConvert's form, which scripts parse."""
    from onnx2mnn.runtime_ref.mnn import MnnExecutor
    from onnx2mnn.schema.enums import Layout, Source
    from onnx2mnn.schema.file import read_model
    from onnx2mnn.schema.metadata import properties_of

    file = read_model(path)
    with file.blamed():
        net, ports, properties = file.net, MnnExecutor(file), properties_of(file.net)
    inputs = (op for op in net.ops if op.type == "Input" and op.outputs)
    channels_last = net.source in (Source.TENSORFLOW, Source.TFLITE)
    yield f"Model default dimensionFormat is {'NHWC' if channels_last else 'NCHW'}"
    yield "Model Inputs:"
    for op, port in zip(inputs, ports.inputs):
        layout = getattr(getattr(op.main, "layout", Layout.NCHW), "name", "Unknown")
        size = ",".join(map(str, port.dims)) + " " * bool(port.dims)
        kind = "float" if port.dtype.kind == "f" else port.dtype.name
        yield printable(f"[ {port.name} ]: dimensionFormat: {layout}, size: [ {size}], type is {kind}")
    yield "Model Outputs:"
    yield from (printable(f"[ {name} ]") for name in ports.outputs)
    yield printable(f"Model Version: {(net.extra_info and net.extra_info.version) or '< 2.0.0'}")
    if properties:
        yield "MetaData: Begin"
        yield from (printable(f"[Meta] {key} : {text}") for key, text in sorted(properties.items()))
        yield "MetaData: End"


def _list_operators(providers: Sequence[str]) -> str:
    from onnx2mnn.converter.providers.loading import Providers

    names = sorted({printable(rule.label) for rule in Providers(providers).registry.rules})
    return "\n".join(["Dump ONNX support Ops", *names, f"Total: {len(names)}"])


def _format_help() -> str:
    page = click.HelpFormatter(max_width=120)
    page.write_usage("onnx2mnn", "-f ONNX --modelFile MODEL.onnx --MNNModel MODEL.mnn [FLAGS]")
    with page.section("Example"):
        page.write_text("onnx2mnn -f ONNX --modelFile model.onnx --MNNModel model.mnn --fp16")
    with page.section("MNNConvert's flags"):
        page.write_dl([(f"--{name}", describe_flag(flag).replace("`", "")) for name, flag in FLAGS.items()])
    return page.getvalue().rstrip()
