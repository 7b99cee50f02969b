"""`traceql export`: write a trace as Parquet, or as a Chrome trace."""

import re
from pathlib import Path

from polars.exceptions import PolarsError

from traceql.analysis.trace import Analysis
from traceql.running.paths import refuse_overwriting
from traceql.model.errors import UsageError
from traceql.readers.identify import is_export
from traceql.readers.parquet import write_export
from traceql.exports.perfetto import write_chrome_trace
from traceql.model.frames import FRAMES
from traceql.model.wording import printable


def stem(path: str) -> str:
    return (
        re.sub(r"(\.(pt|trace|json|gz|zstd?|sqlite|nsys-rep|qdrep|log|jsonl))+$", "", Path(path).name).strip("-.")
        or "trace"
    )


def distinct_stems(paths: list[str]) -> list[str]:
    stems = [stem(path) for path in paths]
    return stems if len(set(stems)) == len(stems) else [f"{index}-{name}" for index, name in enumerate(stems)]


def export(analysis: Analysis, output: Path, *, perfetto: bool) -> Path:
    """Returns what was written."""
    if perfetto and not output.name.endswith((".json", ".json.gz")):
        output /= f"{stem(analysis.recording.path)}.perfetto.json"
    refuse_overwriting(output, [analysis.recording.path])
    try:
        if perfetto:
            write_chrome_trace(analysis, output)
        else:
            _write_parquet(analysis, output)
    except (OSError, PolarsError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot write {printable(str(output))} ({reason}); choose another place.") from None
    return output


def _write_parquet(analysis: Analysis, directory: Path) -> None:
    if directory.is_dir() and not is_export(directory) and any(directory.iterdir()):
        raise UsageError(f"{printable(str(directory))} holds other files; export to a new or empty directory.")
    frames = {name: analysis.with_steps(name) for name in FRAMES} | {"steps": analysis.steps}
    write_export(analysis.recording, frames, directory)
