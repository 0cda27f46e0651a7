"""Finds which branches and loop bodies the inputs reach, and whether the model is defined for a probe."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import NodeProto

from onnx2mnn.converter.accuracy.compare import is_exact, is_numeric
from onnx2mnn.converter.load.cutting import cut_model
from onnx2mnn.converter.runners.models import RunnableOnnx
from onnx2mnn.converter.runners.protocol import Feeds
from onnx2mnn.errors import CannotVerifyError
from onnx2mnn.onnx_graphs import all_nodes, subgraphs
from onnx2mnn.runtime_ref.onnx.executor import Draw
from onnx2mnn.schema.naming import node_label

_PARTS = {"If": ("the else branch", "the then branch"), "Loop": ("the body",)}
_ARITHMETIC = ("Add", "Cast", "CumSum", "MatMul", "Mul", "Pow", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Sub")
_LEAST_STEPS, _MORE_STEPS = 5000, 20


class Coverage:
    """Follows the model's control flow on the bundled executor. `missing` has the parts that no input has reached."""

    def __init__(self, onnx: RunnableOnnx) -> None:
        nodes = onnx.proto.graph.node
        self.missing = [_name_part(node, word) for node in all_nodes(nodes) for word in _PARTS.get(node.op_type, ())]
        ends = [name for node in nodes if subgraphs(node) for name in node.output if name]
        self._reached: set[str] = set()
        self._has_loops = any(node.op_type == "Loop" for node in all_nodes(nodes))
        self._steps, self._allowed_steps = 0, math.inf
        self._executor = onnx.bundled.make_executor(cut_model(onnx.proto, ends), self._note) if self.missing else None

    def find_new_parts(self, feeds: Feeds) -> set[str] | None:
        """Return the missing parts that `feeds` reach, or None if the bundled executor does not run on them."""
        return self._follow(feeds) if self.missing else set()

    def is_endless(self, feeds: Feeds) -> bool:
        """Tell whether `feeds` keep a loop going far longer than the first inputs did, and so perhaps for ever."""
        return self._has_loops and self._follow(feeds) is None and self._steps > self._allowed_steps

    def _follow(self, feeds: Feeds) -> set[str] | None:
        self._reached, self._steps = set(), 0
        try:
            assert self._executor
            self._executor.run(feeds)
        except CannotVerifyError:
            return None
        finally:
            if self._allowed_steps == math.inf:
                self._allowed_steps = _LEAST_STEPS + _MORE_STEPS * self._steps
        return self._reached.intersection(self.missing)

    def add(self, parts: set[str] | None) -> None:
        self.missing = [part for part in self.missing if part not in (parts or ())]

    def _note(self, node: NodeProto, inputs: list[Any], compute: Callable[[list[Any]], Any]) -> Any:
        self._steps += 1
        if self._steps > self._allowed_steps:
            raise CannotVerifyError("it takes too many steps")
        if node.op_type == "If":
            self._reached.add(_name_part(node, _PARTS["If"][bool(inputs[0].item())]))
        elif node.op_type == "Loop" and all(x is None or x.item() > 0 for x in inputs[:2]):
            self._reached.add(_name_part(node, *_PARTS["Loop"]))
        return compute(inputs)


def _name_part(node: NodeProto, word: str) -> str:
    return f"{word} of {node_label(node)}"


def find_undefined_node(onnx: RunnableOnnx, feeds: Feeds, draw: Draw) -> str:
    """Return the first node that `feeds` take where no conversion is promised: to NaN, or past float32 or int32."""
    found: list[str] = []

    def check(node: NodeProto, inputs: list[Any], compute: Callable[[list[Any]], Any]) -> Any:
        result = compute(inputs)
        operands = [x for x in inputs if is_numeric(x)]
        outputs = result if isinstance(result, tuple) else () if isinstance(result, list) else (result,)
        results = map(np.asarray, outputs)
        if not found and operands and any(_is_undefined(node, operands, y) for y in results if is_numeric(y)):
            found.append(node_label(node))
        return result

    with suppress(CannotVerifyError):
        onnx.bundled.make_executor(onnx.proto, check).run(feeds, draw=draw)
    return found[0] if found else ""


def _is_undefined(node: NodeProto, operands: list[Any], y: Any) -> bool:
    if not is_exact(y.dtype):
        fresh = not any(_is_huge(x) for x in operands if not is_exact(x.dtype))
        return bool(np.isnan(y).any() or (fresh and node.op_type != "ConstantOfShape" and _is_huge(y)))
    if node.op_type in ("Div", "Mod"):
        return not operands[-1].all()
    if node.op_type == "Cast" and not is_exact(operands[0].dtype) and y.dtype.kind in "iu":
        return bool((np.trunc(operands[0].astype(np.float64)) != y).any() or _is_wide(y))
    return node.op_type in _ARITHMETIC and _is_wide(y) and not any(map(_is_wide, operands))


def _is_huge(x: Any) -> bool:
    return bool((np.abs(x.astype(np.float64)) > np.finfo(np.float32).max).any())


def _is_wide(x: Any) -> bool:
    return x.dtype.kind in "iu" and bool((np.abs(x.astype(np.float64)) >= 2**31).any())
