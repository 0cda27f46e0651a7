"""Declares the options of a verification, and checks them."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from onnx2mnn.converter.accuracy.limits import Limits, parse_limits
from onnx2mnn.converter.io.paths import StrPath, as_path
from onnx2mnn.converter.runners.settings import DEFAULT_TIMEOUT, BackendOption, MnnPython, Timeout
from onnx2mnn.converter.samples.settings import RunOptions, SampleSettings, check_sample_settings
from onnx2mnn.option import Option, need, parse_options

_TRUTH = "true or false", lambda x: x in (False, True)
_ENGINE = Option("By default the real one, if installed.")
_PRECISION = Option("fp16 is a phone's arithmetic. It is simulated, except with --mnn-python or --backend.")
_for_command = partial(Option, reach="command")


class Settings(NamedTuple):
    """Declares the keywords of `onnx2mnn.verify`, which are also its flags. `docs/verify-reference.md` has them."""

    samples: SampleSettings = SampleSettings()
    rtol: Annotated[float | None, Option("The relative tolerance. By default 1e-3, or more for fewer bits.")] = None
    atol: Annotated[float | None, Option("The absolute tolerance. By default 2e-4 of the peak, or more.")] = None
    rel_l2: Annotated[float | None, Option("Judge each output by its relative L2 error alone, up to this.")] = None
    onnx_engine: Annotated[Literal["reference", "onnxruntime"] | None, _ENGINE] = None
    mnn_engine: Annotated[Literal["reference", "mnn"] | None, _ENGINE] = None
    precision: Annotated[Literal["fp32", "fp16"], _PRECISION] = "fp32"
    timeout: Timeout = DEFAULT_TIMEOUT
    all_nodes: Annotated[bool, _for_command("Print the error of each value of both models.", must_be=_TRUTH)] = False
    save_inputs: Annotated[
        StrPath | None, _for_command("Keep the inputs: all in a folder, or the first that fail in an .npz.")
    ] = None
    reduce: Annotated[StrPath | None, _for_command("Write the faulty part as a model, with its data.", "DIR")] = None
    limits: Annotated[
        Limits | None,
        Option("A limit on top1, top5, cosine, psnr, iou, rel_l2 or error.", normalise=parse_limits, flag="limit"),
    ] = None
    strict: Annotated[bool, Option("Fail on a miss even if rounding is proved to be its cause.")] = False
    share: float | None = None
    """Not an option of `verify`: MNNConvert's test, of the largest difference as a share of the largest value."""
    mnn_python: MnnPython = None
    backend: BackendOption = "cpu"


class VerifyOptions(RunOptions, total=False):
    """Lists the keywords of `verify`. It repeats `Settings` for type checkers, which cannot derive it."""

    runs: int | None
    rtol: float | None
    atol: float | None
    rel_l2: float | None
    onnx_engine: Literal["reference", "onnxruntime"] | None
    mnn_engine: Literal["reference", "mnn"] | None
    all_nodes: bool
    save_inputs: StrPath | None
    reduce: StrPath | None
    limits: Limits | None
    strict: bool


def check_settings(given: Mapping[str, Any]) -> Settings:
    s = parse_options(Settings, given)
    for name in ("save_inputs", "reduce"):
        if getattr(s, name) is not None:
            as_path(getattr(s, name), name)
    need(s.rel_l2 is None or s.rtol is s.atol is None, "rel_l2 replaces rtol and atol; give one or the other")
    if s.mnn_python or s.backend != "cpu":
        cause = f"{'mnn_python' if s.mnn_python else 'a backend'} runs the real MNN, not the engine 'reference'"
        need(s.mnn_engine != "reference", f"{cause}; give only one")
        s = s._replace(mnn_engine="mnn")
    elif s.precision == "fp16":
        need(s.mnn_engine != "mnn", "fp16 is simulated by the bundled executor, not by MNN, except with mnn_python")
    check_sample_settings(s.samples)
    return s
