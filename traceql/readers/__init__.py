"""Files in, a `Recording` out. Each package here is one format, chosen by a file's content."""

import sqlite3
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from traceql.model.columns import Detail
from traceql.model.errors import TraceError
from traceql.model.frames import wanted_for
from traceql.readers.format import Format
from traceql.readers.identify import format_of, is_export
from traceql.readers.source import Progress, open_source
from traceql.vocabulary.files import frameworks_in, rank_in, role_in

if TYPE_CHECKING:
    from traceql.model.recording import Recording


def read(
    path: str, *, detail: Detail = Detail.ALL, every_call: bool = True, progress: Progress | None = None
) -> "Recording":
    try:
        if is_export(Path(path)):
            from traceql.readers.stored import read_export  # loads Polars

            return read_export(path)
        with open_source(path, progress) as source:
            found = format_of(source)
            recording = found.read(source, wanted_for(detail, every_call=every_call))
    except OSError as error:
        raise TraceError(f"It cannot be read ({error.strerror}); check the path and its permissions.") from error
    if recording.meta.rank is None and not recording.meta.process_ranks:
        recording.meta.rank = rank_in(Path(path))
    recording.meta.role = role_in(Path(path))
    recording.meta.frameworks += frameworks_in(Path(path))
    return replace(recording, traits=found.traits)


def format_if_has_kernel(path: str) -> Format | None:
    """Looks for a first kernel and stops there, without loading Polars.

    None if there is no kernel or anything is amiss: then only a full read can say why.
    """
    if not Path(path).is_file():
        return None
    try:
        with open_source(path) as source:
            found = format_of(source)
            return found if found.has_kernel(source) else None
    except (TraceError, OSError, sqlite3.Error):
        return None
