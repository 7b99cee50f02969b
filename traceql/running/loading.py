"""One file to an analysis or a digest, through the cache."""

from typing import TYPE_CHECKING

from traceql.running.cache import Entry, trim
from traceql.running.paths import failure
from traceql.model.errors import TraceError
from traceql.readers import read
from traceql.readers.source import Progress
from traceql.model.settings import Settings
from traceql.model.summary import Digest, FileError
from traceql.model.wording import shorten, valid_unicode

if TYPE_CHECKING:
    from traceql.analysis.trace import Analysis


def _analyse(
    path: str, settings: Settings, entry: Entry, progress: Progress | None, *, launch_shapes: bool, keep_frames: bool
) -> "Analysis":
    recording = entry.recording(launch_shapes=launch_shapes)
    if recording is None:
        recording = read(path, launch_shapes=launch_shapes, progress=progress)
        if keep_frames:
            entry.store_recording(recording, launch_shapes=launch_shapes)
    from traceql.analysis.trace import Analysis

    return Analysis(recording, settings)


def load_analysis(
    path: str, settings: Settings, *, cache: bool = True, launch_shapes: bool = True, progress: Progress | None = None
) -> "Analysis":
    entry = Entry(path, enabled=cache)
    try:
        analysis = _analyse(path, settings, entry, progress, launch_shapes=launch_shapes, keep_frames=True)
    except TraceError as error:
        raise failure(FileError(valid_unicode(path), str(error))) from None
    if entry.is_cacheable:
        trim()
    return analysis


def digest_of(analysis: "Analysis") -> Digest:
    from traceql.analysis.digest import digest
    from traceql.detectors import trace_findings

    return digest(analysis, trace_findings(analysis))


def reduce_file(
    path: str, settings: Settings, *, cache: bool, keep_frames: bool = False, progress: Progress | None = None
) -> Digest | FileError:
    """What every engine runs for each file. Nothing that a file holds may stop the others."""
    entry = Entry(path, enabled=cache)
    if cached := entry.digest(settings):
        return cached
    try:
        digest = digest_of(_analyse(path, settings, entry, progress, launch_shapes=False, keep_frames=keep_frames))
    except TraceError as error:
        return FileError(valid_unicode(path), str(error))
    except MemoryError:
        return FileError(valid_unicode(path), "It does not fit in memory; record fewer steps, or use a larger machine.")
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Polars is no Exception
        return FileError(valid_unicode(path), unexpected(error))
    entry.store_digest(settings, digest)
    return digest


def unexpected(error: BaseException) -> str:
    return f"traceql failed unexpectedly ({shorten(f'{type(error).__name__}: {error}', 200)}); please report this."
