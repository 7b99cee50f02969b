"""Files in, a `Recording` out. Readers are chosen by content, and each loads its libraries only when it runs."""

from pathlib import Path
from typing import TYPE_CHECKING

from traceql.model.errors import TraceError
from traceql.readers.identify import is_export, reader_for
from traceql.readers.source import Progress, Source, open_source
from traceql.vocabulary.files import frameworks_in, rank_in, role_in

if TYPE_CHECKING:
    from traceql.model.recording import Recording


def read(path: str, *, launch_shapes: bool = True, progress: Progress | None = None) -> "Recording":
    """Without `launch_shapes` a reader may leave out grid and block sizes, which no rule needs."""
    try:
        if is_export(Path(path)):
            from traceql.readers.parquet import read_export

            return read_export(path)
        with open_source(path, progress) as source:
            recording = _read_source(source, launch_shapes)
    except OSError as error:
        raise TraceError(f"It cannot be read ({error.strerror}); check the path and its permissions.") from error
    if recording.meta.rank is None:
        recording.meta.rank = rank_in(Path(path))
    recording.meta.role = role_in(Path(path))
    recording.meta.frameworks += frameworks_in(Path(path))
    return recording


def _read_source(source: Source, launch_shapes: bool) -> "Recording":
    kind = reader_for(source)
    if kind == "chrome":
        from traceql.readers.chrome import read_chrome

        return read_chrome(source)
    if kind == "log":
        from traceql.readers.logs import read_log

        return read_log(source)
    from traceql.readers.nsys import read_nsys

    return read_nsys(source, is_report=kind == "nsys-rep", launch_shapes=launch_shapes)
