"""Options and output that several commands have in common."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from traceql.model.errors import UsageError
from traceql.model.wording import printable

if TYPE_CHECKING:
    from traceql.analysis.trace import Analysis
    from traceql.model.summary import Report

EXIT_FAILED, EXIT_UNUSABLE = 1, 2
_PROGRESS_AFTER_SECONDS = 0.7
_MOST_ERRORS = 20

Paths = Annotated[
    list[str], typer.Argument(metavar="PATH...", help="Files, directories or globs; - is standard input.")
]
OnePath = Annotated[str, typer.Argument(metavar="PATH", help="A trace, a log or an export.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Markdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown for an issue or a pull request.")]
Step = Annotated[str | None, typer.Option(metavar="REGEX", help="The range that opens each step.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache.")]
Engine = Annotated[Literal["local", "ray"], typer.Option(help="Where files are read.")]
Address = Annotated[str | None, typer.Option(help="The Ray cluster; else RAY_ADDRESS, else a local one.")]


def complain(message: str) -> None:
    print(f"traceql: {printable(message)}", file=sys.stderr)


def at_most_one(**flags: bool) -> None:
    if len(given := [f"--{name}" for name, value in flags.items() if value]) > 1:
        raise UsageError(f"{' and '.join(given)} exclude each other; pass one.")


def print_json(value: object) -> None:
    import json

    import msgspec

    print(json.dumps(msgspec.json.decode(msgspec.json.encode(value)), indent=2))  # ASCII, so safe in any terminal


def exit_if_unreadable(report: "Report") -> None:
    for error in report.errors[:_MOST_ERRORS]:
        complain(f"{error.path}: {error.message}")
    if more := report.errors[_MOST_ERRORS:]:
        complain(f"{len(more):,} more are unreadable; --json lists them.")
    if report.errors:
        raise typer.Exit(EXIT_UNUSABLE)


def analyse(path: str, step: str | None, no_cache: bool, *, launch_shapes: bool = True) -> "Analysis":
    from traceql.running.loading import load_analysis
    from traceql.running.paths import one_trace
    from traceql.model.settings import load_settings

    with progress_bar() as progress:
        settings = load_settings(step=step)
        analysis = load_analysis(
            one_trace(path), settings, cache=not no_cache, launch_shapes=launch_shapes, progress=progress
        )
    if analysis.meta.damage:  # these commands' own output has no place for a finding
        complain(f"{analysis.recording.path} is incomplete: {'; '.join(analysis.meta.damage)}.")
    return analysis


@contextmanager
def progress_bar() -> Iterator[Callable[[float], None] | None]:
    """A bar on stderr, if that is a terminal and the read turns out to be long."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar, began = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False), time.monotonic()
    task = bar.add_task("Reading", total=1)
    with ExitStack() as shown:

        def advance(done: float) -> None:
            bar.update(task, completed=done)
            if not bar.live.is_started and time.monotonic() - began > _PROGRESS_AFTER_SECONDS:
                shown.enter_context(bar)

        yield advance
