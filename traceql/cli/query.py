import sys
from typing import Annotated

import typer

from traceql.cli import shared


def query(
    paths: shared.Paths,
    sql: Annotated[str, typer.Argument(metavar="SQL", help='Polars SQL; "show tables" lists the tables.')],
    json: shared.Json = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    step: shared.Step = None,
    no_cache: shared.NoCache = False,
) -> None:
    """Run SQL over a trace's frames, steps and tables."""
    from traceql.running.paths import all_traces
    from traceql.api.sql import run_sql
    from traceql.reports.terminal import Screen
    from traceql.reports.text_tables import frame_csv, frame_text

    shared.at_most_one(json=json, csv=csv)
    files = all_traces(paths)
    result = run_sql((shared.analyse(path, step, no_cache) for path in files), sql, several=len(files) > 1)
    if json:
        shared.print_json(result.to_dicts())
    elif csv:
        print(frame_csv(result, for_terminal=sys.stdout.isatty()), end="")
    else:
        frame_text(Screen(), result)
