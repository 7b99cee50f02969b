from pathlib import Path
from typing import Annotated

import typer

from traceql.cli import shared


def compare(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help="A trace, a log or a job's directory.")],
    after: Annotated[str, typer.Argument(metavar="AFTER")],
    json: shared.Json = False,
    markdown: shared.Markdown = False,
    html: Annotated[
        Path | None, typer.Option("--html", "-o", metavar="FILE", help="Also write a page with a plot.")
    ] = None,
    max_slowdown: Annotated[float | None, typer.Option(metavar="PERCENT", min=0, help="Exit 1 past this.")] = None,
    step: shared.Step = None,
    no_cache: shared.NoCache = False,
) -> None:
    """Say whether a change made the step faster, and which part."""
    from traceql.api import comparison
    from traceql.running.paths import all_traces, refuse_overwriting
    from traceql.system.atomic import write_output
    from traceql.reports.terminal import Screen
    from traceql.reports.text_tables import comparison_text

    shared.at_most_one(json=json, markdown=markdown)
    result = comparison.compare(before, after, step=step, cache=not no_cache)
    if html:
        refuse_overwriting(html, all_traces([before, after]))
        write_output(html, result.to_html())
    if json:
        shared.print_json(result._report)
    elif markdown:
        print(result.to_markdown(), end="")
    else:
        comparison_text(Screen(), result._report)
    if max_slowdown is not None and comparison.exceeds(result, max_slowdown):
        shared.complain(f"The median step is more than {max_slowdown:g}% slower.")
        raise typer.Exit(shared.EXIT_FAILED)
