"""Defines the command `onnx2mnn batch`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from onnx2mnn.converter.cli.flags import COMPARING, PATH, conversion_flags, flag, make_flags, parse_output_file
from onnx2mnn.converter.cli.progress import open_bar, open_progress
from onnx2mnn.converter.cli.terminal import echo
from onnx2mnn.converter.verify.settings import Settings

if TYPE_CHECKING:
    from onnx2mnn.converter.batch.job import Job, JobOutcome
    from onnx2mnn.converter.batch.pool import Results


def _parse_shard(_context: object, _flag: object, text: str) -> slice:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{text!r} is not of the form I/N, with I from 1 to N")
    return slice(int(match[1]) - 1, None, int(match[2]))


@click.command()
@click.argument("sources", nargs=-1, required=True, type=PATH, metavar="SOURCE...")
@click.option("-o", "--output", required=True, type=PATH, metavar="OUT", help="The folder to write to.")
@flag("-j", "--jobs", "count", type=click.IntRange(1), metavar="N", help="Worker processes. By default, one a core.")
@flag("--timeout", type=float, metavar="SECONDS", help="How long one model may take. By default, 1800.")
@flag("--shard", default="1/1", metavar="I/N", callback=_parse_shard, help="Do only the I-th of N shares, from 1.")
@flag("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask cluster, which must see the same files.")
@flag("--junit", callback=parse_output_file, metavar="FILE", help="Write JUnit XML, with a test case for each model.")
@flag("--json", "json_file", callback=parse_output_file, metavar="FILE", help="Write the results as JSON.")
@flag("--markdown", callback=parse_output_file, metavar="FILE", help="Write a summary for a CI job's page.")
@flag("--html", callback=parse_output_file, metavar="FILE", help="Write one self-contained page for all models.")
@conversion_flags
@flag("--verify/--no-verify", help="Also run each pair of models, and compare them.")
@make_flags(Settings, [name for name in COMPARING if name != "timeout"])
@click.pass_context
def batch(
    context: click.Context,
    /,
    sources: Sequence[Path],
    output: Path,
    count: int | None,
    shard: slice,
    scheduler: str | None,
    junit: Path | None,
    json_file: Path | None,
    markdown: Path | None,
    html: Path | None,
    **options: Any,
) -> int:
    """Convert many models, and skip those that are up to date.

    A SOURCE is a model, a folder to search for *.onnx, a TOML manifest, or a pattern such as "v*/*.onnx". A model that
    fails does not stop the others.

    \b
    Example:
      onnx2mnn batch models -o build/mnn --verify --junit report.xml
    """
    from onnx2mnn.converter.batch import report as reports
    from onnx2mnn.converter.batch.cluster import run_on_cluster
    from onnx2mnn.converter.batch.job import JobOutcome
    from onnx2mnn.converter.batch.planning import plan_jobs
    from onnx2mnn.converter.batch.pool import run_locally
    from onnx2mnn.converter.batch.report_html import render_html
    from onnx2mnn.converter.io.output import write_file

    given = {key: x for key, x in options.items() if context.get_parameter_source(key) != ParameterSource.DEFAULT}
    every_job = plan_jobs(sources, output, given)
    jobs = [job._replace(debug=bool(context.obj)) for job in every_job[shard]]
    wanted = (
        (junit, reports.render_junit),
        (json_file, reports.render_json),
        (markdown, reports.render_markdown),
        (html, render_html),
    )
    _check_before_starting(every_job, sources, output, [path for path, _ in wanted if path])
    outcomes: dict[str, JobOutcome] = {}
    try:
        with open_progress() as show:
            results = run_on_cluster(jobs, scheduler) if scheduler and jobs else run_locally(jobs, count, show)
            _follow(results, outcomes, len(jobs))
    finally:  # after Ctrl-C too, so that an earlier report is not taken for this one
        rows = [(job, outcomes.get(job.target, JobOutcome("not-run", "the batch was stopped"))) for job in jobs]
        for path, render in wanted:
            if path:
                write_file(path, render(rows))
    echo(reports.summarize(rows))
    return reports.choose_exit_status(rows)


def _check_before_starting(jobs: Sequence[Job], sources: Sequence[Path], folder: Path, reports: Sequence[Path]) -> None:
    """Find now, and say once, what would fail every model or lose the results."""
    from onnx2mnn.converter.batch.cache import FOLDER
    from onnx2mnn.converter.cli.report_paths import check_reports
    from onnx2mnn.converter.io.output import check_output
    from onnx2mnn.converter.providers.loading import Providers
    from onnx2mnn.schema.naming import weights_of

    check_output(folder / FOLDER / "record")
    code = [file for names in dict.fromkeys(job.providers for job in jobs) for file in Providers(names).files()]
    check_reports(
        reports,
        models=[job.model for job in jobs],
        data=[x.inputs for job in jobs for x in (job.verification and job.verification.samples, job.samples) if x],
        sources=[*sources, *code],
        outputs=[folder, *(path for job in jobs for path in (job.output, weights_of(job.output)))],
    )


def _follow(results: Results, outcomes: dict[str, JobOutcome], total: int) -> None:
    """Collect the outcomes as they come, and show progress.

    A log gets every model; a terminal gets a bar, and the models that have something to say.
    """
    from onnx2mnn.converter.batch.report import format_log_lines

    with closing(results), open_bar("[{bar:24}] {n}/{total}{postfix}", total) as bar:
        failed = 0
        for job, outcome in results:
            outcomes[job.target] = outcome
            failed += outcome.verdict != "pass"
            if bar.disable or outcome.verdict != "pass" or (outcome.notes and outcome.status == "converted"):
                with bar.external_write_mode():
                    echo(f"[{len(outcomes)}/{total}] " + "\n".join(format_log_lines(job, outcome)), err=True)
            bar.set_postfix_str(f"{failed} failed" if failed else "", refresh=False)
            bar.update()
