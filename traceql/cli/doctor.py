import tempfile
from pathlib import Path

import typer

import traceql
from traceql.cli import shared


def doctor() -> None:
    """Check that this machine can record, with a test capture if it has a GPU.

    Exits 1 if something is broken; what is merely absent is a warning.
    """
    from traceql.capture.doctor import Check, checks  # these take 0.1 s, which `--help` does without
    from traceql.reports.terminal import STYLES, Screen

    with tempfile.TemporaryDirectory(prefix="traceql-") as directory:
        results = list(checks(Path(directory)))
        if any(Path(directory).iterdir()):
            errors = [finding for finding in traceql.inspect(directory).findings if finding.severity == "error"]
            results += [Check("capture", "error", finding.message, finding.fix) for finding in errors]
            results += [] if errors else [Check("capture", "ok", "a test kernel was recorded")]
        elif any(check.name == "GPU" and check.level == "ok" for check in results):
            results.append(Check("capture", "error", "no test trace was written", "Run without another profiler."))
    screen = Screen()
    for check in results:
        screen.paragraph(f"{check.name}: {check.found}", check.level.ljust(9), STYLES[check.level])
        if check.fix:
            screen.paragraph(check.fix, " " * 9)
    raise typer.Exit(shared.EXIT_FAILED if any(check.level == "error" for check in results) else 0)
