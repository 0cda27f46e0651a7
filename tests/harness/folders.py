"""Write and read case folders, and compare outputs with theirs.

A case is a folder in the ONNX model zoo layout: model.onnx and test_data_set_N/{input,output}_K.pb.
An optional case.json holds "rtol" and "atol", or "rel_l2" (a limit on |got - expected| / |expected|), "args" (extra
flags for onnx2mnn), "refusal_ok" (a clear refusal also passes) and "random" (only shapes and finiteness are compared).
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

Tensors = Mapping[str, np.ndarray]
MISMATCH = 3  # the exit status of a step that finds other values


def write_data(folder: Path, data_sets: Sequence[tuple[Tensors, Tensors]], **settings: object) -> None:
    """Write (inputs, expected outputs) pairs, and `settings` as case.json, into `folder`."""
    for n, pair in enumerate(data_sets):
        data_set = folder / f"test_data_set_{n}"
        data_set.mkdir(parents=True, exist_ok=True)
        for stem, tensors in zip(("input", "output"), pair):
            for k, (name, value) in enumerate(tensors.items()):
                onnx.save_tensor(numpy_helper.from_array(np.asarray(value), name), str(data_set / f"{stem}_{k}.pb"))
    if settings:
        (folder / "case.json").write_text(json.dumps(settings) + "\n")


def record(folder: Path, feeds: Sequence[Tensors], **settings: object) -> None:
    """Run folder/model.onnx on ONNX Runtime for each of `feeds`, and keep its outputs as the expected ones."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    write_data(folder, [(feed, dict(zip(names, session.run(None, dict(feed))))) for feed in feeds], **settings)


def write_case(folder: Path, model: onnx.ModelProto, feeds: Sequence[Tensors], **settings: object) -> None:
    """Save `model` in `folder` and record ONNX Runtime's outputs for `feeds`."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, str(folder / "model.onnx"))
    record(folder, feeds, **settings)


def cases_in(folders: list[Path]) -> list[Path]:
    return sorted(path.parent.resolve() for folder in folders for path in folder.rglob("model.onnx"))


def settings_of(case: Path) -> dict:
    file = case / "case.json"
    return json.loads(file.read_text()) if file.exists() else {}


def read_tensors(folder: Path, stem: str) -> list[tuple[str, np.ndarray]]:
    count = len(list(folder.glob(f"{stem}_*.pb")))
    protos = [onnx.load_tensor(str(folder / f"{stem}_{k}.pb")) for k in range(count)]
    return [(proto.name, numpy_helper.to_array(proto)) for proto in protos]


def difference(got: np.ndarray, want: np.ndarray, settings: dict) -> str | None:
    if got.shape != want.shape:
        return f"shape {got.shape}, expected {want.shape}"
    if (got.dtype.kind == "f") != (want.dtype.kind == "f"):
        return f"type {got.dtype}, expected {want.dtype}"
    if settings.get("random"):
        return None if np.isfinite(got).all() else "not finite"
    if "rel_l2" in settings:
        error = np.linalg.norm(got - want) / np.linalg.norm(want)
        return None if error <= settings["rel_l2"] else f"relative L2 error {error:.3g}"
    exact = want.dtype.kind in "biu"
    half = want.dtype.itemsize <= 2 and not exact
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.abs(want[np.isfinite(want)])
    scale = min(float(finite.max()), 1e4) if finite.size else 1.0
    # MNN's vector kernels approximate exp, tanh and erf, so the floor follows the output's scale.
    rtol = 0 if exact else settings.get("rtol", 1e-2 if half else 1e-3)
    atol = settings.get("atol", 0 if exact else (2e-3 if half else 2e-4) * max(scale, 1e-3))
    close = np.isclose(got, want, rtol=rtol, atol=atol, equal_nan=True)
    if close.all():
        return None
    at = tuple(int(i) for i in np.argwhere(~close)[0])
    return f"{(~close).sum()}/{close.size} differ, first at {at}: {got[at]:.10g}, expected {want[at]:.10g}"
