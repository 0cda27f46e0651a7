"""Declares the options that name the files of a search: a plan to replay, one to save, and a page."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict

from onnx2mnn.converter.io.output import check_output
from onnx2mnn.converter.io.paths import StrPath, as_output_file
from onnx2mnn.option import Option, need
from onnx2mnn.schema.naming import weights_of


class PlanPaths(NamedTuple):
    """Declares the keywords of `onnx2mnn.convert`, and its flags, that name the files of a search."""

    plan: Annotated[StrPath | None, Option("Follow this plan, with no search.", "PLAN.toml", reach="manifest")] = None
    save_plan: Annotated[StrPath | None, Option("Write what the searches chose.", "PLAN.toml", reach="command")] = None
    html: Annotated[
        StrPath | None, Option("Write a page that plots size against error.", "PAGE.html", reach="command")
    ] = None

    def check_outputs(self, model: Path, sources: Sequence[Path]) -> list[Path]:
        """Return every file that the conversion writes. A plan may be saved over the one that is replayed."""
        outputs = [model, *(as_output_file(file) for file in (self.save_plan, self.html) if file is not None)]
        for output in outputs:
            is_plan = self.save_plan is not None and output == Path(self.save_plan)
            check_output(output, [*sources, *([Path(self.plan)] if self.plan and not is_plan else [])])
        distinct = {os.path.realpath(output) for output in [*outputs, weights_of(model)]}
        need(len(distinct) > len(outputs), "the model, the plan and the page each need a path of their own")
        return outputs


class PlanKeywords(TypedDict, total=False):
    """Repeats `PlanPaths` for type checkers."""

    plan: StrPath | None
    save_plan: StrPath | None
    html: StrPath | None
