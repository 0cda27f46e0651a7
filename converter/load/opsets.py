"""Gives a model's opset imports one spelling."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import ModelProto, OperatorSetIdProto, helper

from onnx2mnn.converter.load.faults import ReadFault, quote
from onnx2mnn.onnx_graphs import all_nodes

DEFAULT_DOMAIN_ALIAS = "ai.onnx"
_NEWEST = {"ai.onnx.ml": 5, "ai.onnx.preview": 1, "com.microsoft": 1, "mmcv": 1, "mmdeploy": 1}


def read_imports(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Return the imported version of each domain.

    Of several for one domain, the standard binds nodes to the highest.
    """
    versions: dict[str, int] = {}
    for entry in imports:
        domain = "" if entry.domain == DEFAULT_DOMAIN_ALIAS else entry.domain
        if not 0 <= entry.version < 2**31:
            raise ReadFault(f"it imports the impossible opset {entry.version} of the domain {quote(domain)}")
        versions[domain] = max(entry.version, versions.get(domain, 0))
    return versions


def normalise_imports(model: ModelProto) -> None:
    versions = read_imports(model.opset_import)
    if not versions and model.ir_version not in (1, 2):  # these two came before opsets
        raise ReadFault("it imports no opset, so it is truncated or incomplete", "download or export it again")
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in (versions or {"": 1}).items())


def import_known_domains(model: ModelProto) -> None:
    """Import the newest version of each known domain that a node uses without an import, as ONNX Runtime does."""
    missing = {node.domain for node in all_nodes(model.graph.node)} - read_imports(model.opset_import).keys()
    model.opset_import.extend(helper.make_opsetid(name, _NEWEST[name]) for name in sorted(missing & _NEWEST.keys()))
