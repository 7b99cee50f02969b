from pathlib import Path
from typing import Annotated

import typer

from traceql.cli import shared


def report(
    paths: shared.Paths,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.html")] = Path("report.html"),
    step: shared.Step = None,
    engine: shared.Engine = "local",
    address: shared.Address = None,
    no_cache: shared.NoCache = False,
) -> None:
    """Write one HTML file with the verdict and the plots. It works offline."""
    from traceql.running.engines import Reading
    from traceql.api.inspection import inspect_paths
    from traceql.running.paths import refuse_overwriting
    from traceql.system.atomic import write_output
    from traceql.model.settings import load_settings
    from traceql.model.wording import printable

    with shared.progress_bar() as progress:
        reading = Reading(cache=not no_cache, engine=engine, address=address, progress=progress)
        result = inspect_paths(paths, load_settings(step=step), reading, hold=True)
    if result.traces:
        refuse_overwriting(output, result._report.paths)
        write_output(output, result.to_html())
        print(f"Wrote {printable(str(output))}")
    shared.exit_if_unreadable(result._report)
