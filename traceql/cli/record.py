from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from traceql.cli import shared


def record(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    steps: Annotated[
        str | None, Option(metavar="A-B", help="Iterations A to B-1, counted at the optimizer (5-15).")
    ] = None,
    out: Annotated[
        Path | None, Option("--out", "--output", "-o", metavar="DIR", help="Where traces go (traces).")
    ] = None,
    backend: Annotated[Literal["torch", "nsys"] | None, Option(help="The profiler (torch).")] = None,
    ranks: Annotated[str | None, Option(metavar="0,8-15", help="The ranks that record (all).")] = None,
) -> None:
    """Profile an unedited training script, then inspect the result.

    Exits with the command's own status. The other TRACEQL_ variables of Capture apply too.
    """
    from traceql.capture import launch
    from traceql.cli.inspect import inspect
    from traceql.model.errors import TraceError

    status, traces = launch.record(command, {"steps": steps, "out": out, "backend": backend, "ranks": ranks})
    try:
        if traces:
            inspect([str(path) for path in traces])
        else:
            shared.complain(
                "No trace was written: the command must step a torch optimizer until the window opens; "
                "lower --steps, or use traceql.capture.Capture in a loop without an optimizer."
            )
    except (TraceError, typer.Exit):
        status = status or shared.EXIT_UNUSABLE
    raise typer.Exit(status)
