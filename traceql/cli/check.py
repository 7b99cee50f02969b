import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from traceql.cli import shared

if TYPE_CHECKING:
    from traceql.model.summary import Report


def check(
    paths: shared.Paths,
    json: shared.Json = False,
    quick: Annotated[bool, Option("--quick", help="Stop at the first kernel, unless a limit needs the rest.")] = False,
    min_kernels: Annotated[int | None, Option(metavar="N", help="Kernels that each trace must hold.")] = None,
    require_kernel: Annotated[list[str] | None, Option(metavar="REGEX", help="A kernel that must have run.")] = None,
    forbid_kernel: Annotated[list[str] | None, Option(metavar="REGEX", help="A kernel that must not have.")] = None,
    fail_on: Annotated[list[str] | None, Option(metavar="RULE", help="Fail on this rule's findings too.")] = None,
    max_step_ms: Annotated[float | None, Option(metavar="X", help="Limit on the median working step.")] = None,
    exclude: Annotated[list[str] | None, Option(metavar="GLOB", help="Files to leave out.")] = None,
    baseline: Annotated[str | None, Option(metavar="FILE", help="Fail on slower steps or new warnings.")] = None,
    max_slowdown: Annotated[float | None, Option(metavar="PERCENT", help="Allowed over the baseline (10).")] = None,
    save_baseline: Annotated[Path | None, Option(metavar="FILE", help="Write a baseline, if the check passes.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    step: shared.Step = None,
    engine: shared.Engine = "local",
    address: shared.Address = None,
    no_cache: shared.NoCache = False,
) -> None:
    """Pass or fail captures, for CI.

    Exits 0 on a pass, 1 on a failure, and 2 if a file is unreadable, none matched or the usage is wrong.
    """
    from traceql.running.engines import Reading
    from traceql.api.gate import check_paths
    from traceql.running.paths import refuse_overwriting
    from traceql.model.settings import load_settings

    settings = load_settings(
        min_kernels=min_kernels,
        require_kernel=require_kernel,
        forbid_kernel=forbid_kernel,
        fail_on=fail_on,
        max_step_ms=max_step_ms,
        exclude=exclude,
        baseline=baseline or ("" if save_baseline else None),  # a new baseline replaces the project's
        max_slowdown=max_slowdown,
        step=step,
    )
    with shared.progress_bar() as progress:
        reading = Reading(cache=not no_cache, engine=engine, address=address, progress=progress)
        report, digests = check_paths(paths, settings, reading, quick=quick and not save_baseline)
    for output in filter(None, (junit, save_baseline)):
        refuse_overwriting(output, report.paths)
    if junit:
        from traceql.system.atomic import write_output
        from traceql.reports import ci

        write_output(junit, ci.junit(report))
    if save_baseline and report.passed:
        from traceql.api import baseline as baselines

        baselines.save_baseline(save_baseline, digests)
    _show(report, json=json)
    shared.exit_if_unreadable(report)
    raise typer.Exit(0 if report.passed else shared.EXIT_FAILED)


def _show(report: "Report", *, json: bool) -> None:
    if json:
        shared.print_json(report)
    else:
        from traceql.reports.terminal import Screen
        from traceql.reports.text import check_text

        check_text(Screen(), report)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        from traceql.reports.ci import github_annotations
        from traceql.reports.markdown import check_markdown

        for annotation in github_annotations(report):
            print(annotation, file=sys.stderr if json else sys.stdout)
        with suppress(KeyError, OSError), Path(os.environ["GITHUB_STEP_SUMMARY"]).open("a", encoding="utf-8") as file:
            file.write(check_markdown(report))
