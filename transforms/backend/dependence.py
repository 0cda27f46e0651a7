"""Tells the values that depend on data from those that the runtime works out while it plans, from shapes alone."""

from __future__ import annotations

from collections.abc import Iterable

from onnx2mnn.transforms.ir import Value
from onnx2mnn.transforms.ir.ops import Measure, Shape
from onnx2mnn.transforms.ir.primitive import Input


class DataValues:
    """The set of the values that depend on data. It finds its members as it is asked, so the graph may still grow.

    The `fixed` inputs count as constants.
    """

    def __init__(self, fixed: Iterable[Value] = ()) -> None:
        self._known = dict.fromkeys(fixed, False)

    def __contains__(self, y: Value) -> bool:
        known, waiting = self._known, [y]
        while waiting:
            x = waiting[-1]
            if x in known:
                pass
            elif x.const or isinstance(x.prim, Shape | Measure):
                known[x] = False
            elif isinstance(x.prim, Input) or not x.prim.pure:
                known[x] = True
            elif unknown := [operand for operand in x.args if operand not in known]:
                waiting += unknown
                continue
            else:
                known[x] = any(known[operand] for operand in x.args)
            waiting.pop()
        return known[y]
