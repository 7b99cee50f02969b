from pathlib import Path
from typing import Annotated

import typer

import traceql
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
    shared.at_most_one(json=json, markdown=markdown)
    result = traceql.compare(before, after, step=step, cache=not no_cache)
    if html:
        with shared.cleaning_up_on_term():
            result.save_html(html)
    if json:
        shared.print_json(result.to_dict())
    elif markdown:
        print(result.to_markdown(), end="")
    else:
        result.show()
    if max_slowdown is not None and (reason := result.failure(max_slowdown)):
        shared.complain(reason)
        raise typer.Exit(shared.EXIT_FAILED)
