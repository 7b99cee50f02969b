"""The `traceql` command. Each command is a few lines over the public API, whose names load on first use."""

import atexit
import gc
import os
import sys
from contextlib import suppress
from typing import Annotated

import typer

from traceql.cli import (
    check,
    compare,
    doctor,
    explain,
    export,
    inspect,
    mcp,
    query,
    record,
    report,
    reproduce,
    steps,
    trend,
    whatif,
)
from traceql.cli.output import prepare_streams
from traceql.cli.shared import EXIT_UNUSABLE, complain
from traceql.model.errors import TraceError, unexpected
from traceql.model.version import __version__
from traceql.system import tuning

app = typer.Typer(
    help="Tells you whether a GPU capture is any good, which code costs the time, and what to change first.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in (inspect, whatif, check, steps, explain, query, compare, trend, report, export, reproduce, mcp, doctor):
    app.command(cls=check.CheckCommand if _module is check else None)(
        getattr(_module, _module.__name__.rpartition(".")[2])
    )
app.command(context_settings={"allow_interspersed_args": False})(record.record)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"traceql {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def run_and_leave() -> None:
    """`main`, for a process that does nothing else."""
    # `record` would hand its variables on to the program that it times, and `mcp` serves requests side by side.
    if sys.argv[1:2] not in (["record"], ["mcp"]):
        tuning.own_process()
    gc.set_threshold(1_000_000)  # imports and a replay make many objects, and next to no cycles
    statuses: list[int] = []
    atexit.register(_leave_at_once, statuses)  # first, so that every library's own handler runs before it
    try:
        main()
    except SystemExit as end:
        statuses += [end.code] if isinstance(end.code, int) else []
        raise


def _leave_at_once(statuses: list[int]) -> None:
    """Skip the interpreter's freeing of every object and module, which is a twentieth of a small trace's time."""
    with suppress(OSError, ValueError, AttributeError):  # then the usual exit deals with the closed stream
        sys.stdout.flush()
        sys.stderr.flush()
        if statuses:
            os._exit(statuses[0])


def main() -> None:
    prepare_streams()
    try:
        app(prog_name="traceql")
    except (SystemExit, KeyboardInterrupt):
        raise
    except TraceError as error:
        complain(str(error))
        sys.exit(EXIT_UNUSABLE)
    except BaseException as error:  # a panic in Polars is no Exception
        if os.environ.get("TRACEQL_DEBUG"):
            raise
        complain(unexpected(error))
        sys.exit(EXIT_UNUSABLE)
