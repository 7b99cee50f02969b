import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from traceql.cli import shared
from traceql.model.errors import UsageError
from traceql.model.wording import printable


def export(
    path: shared.OnePath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="For perfetto also a .json or .json.gz.")
    ],
    format: Annotated[Literal["parquet", "perfetto"], typer.Option(help="perfetto writes a Chrome trace.")] = "parquet",
    steps: Annotated[str | None, typer.Option(metavar="A-B", help="Only the steps at positions A to B-1.")] = None,
    step: shared.Step = None,
    no_cache: shared.NoCache = False,
) -> None:
    """Write a trace as Parquet, or as a Chrome trace for Perfetto."""
    from traceql.exports import parquet as exporting
    from traceql.running.paths import all_traces
    from traceql.api.trace import Trace

    positions = _positions(steps) if steps is not None else None
    files = all_traces([path])
    for file, name in zip(files, exporting.distinct_stems(files), strict=True):
        trace = Trace(shared.analyse(file, step, no_cache))
        trace = trace if positions is None else trace.slice(steps=positions)
        written = exporting.export(
            trace._analysis, output / name if files[1:] else output, perfetto=format == "perfetto"
        )
        print(f"Wrote {printable(str(written))}")


def _positions(text: str) -> range:
    bounds = re.fullmatch(r"\s*(\d{1,8})(?:\s*-\s*(\d{1,8}))?\s*", text)
    if not bounds or not (positions := range(int(bounds[1]), int(bounds[2] or int(bounds[1]) + 1))):
        raise UsageError(f"--steps {text!r} holds no step; write 3 for one, or 3-6 for steps 3 to 5.")
    return positions
