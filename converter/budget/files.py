"""The options that name the files beside a search: a plan to replay, one to save, and a page."""

from typing import Annotated, NamedTuple, TypedDict

from onnx2mnn.converter.io.paths import StrPath
from onnx2mnn.option import Option


class BudgetFiles(NamedTuple):
    plan: Annotated[
        StrPath | None, Option("Store each weight as this plan says, with no search.", "PLAN.toml", reach="manifest")
    ] = None
    save_plan: Annotated[
        StrPath | None, Option("Write what --max-error or --int8 chose.", "PLAN.toml", reach="command")
    ] = None
    html: Annotated[
        StrPath | None, Option("Write a page that plots size against error.", "PAGE.html", reach="command")
    ] = None


class BudgetKeywords(TypedDict, total=False):
    """It repeats `BudgetFiles` for type checkers."""

    plan: StrPath | None
    save_plan: StrPath | None
    html: StrPath | None
