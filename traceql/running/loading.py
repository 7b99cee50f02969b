"""One file to an analysis or a digest, through the cache."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING

from traceql.model.columns import Detail
from traceql.model.digest import Digest, Request
from traceql.model.errors import TraceError, unexpected
from traceql.model.summary import FileError
from traceql.model.wording import valid_unicode
from traceql.readers import read
from traceql.readers.source import Progress, expanded_size
from traceql.running.cache import Entry, trim
from traceql.running.paths import failure
from traceql.system.tuning import keep_freed_memory, share_freed_memory

if TYPE_CHECKING:
    from traceql.analysis.trace import Analysis
    from traceql.model.recording import Recording

_MODEST_BYTES = 512 << 20  # a smaller file takes a few hundred MB either way, so time matters more than memory


@contextmanager
def _recording(
    path: str, detail: Detail, entry: Entry, progress: Progress | None, *, keep_frames: bool, every_call: bool
) -> Iterator["Recording"]:
    """The frames are stored while the block runs, since analysis mostly leaves a core idle."""
    with ThreadPoolExecutor(1) as background:
        recording = entry.recording(detail, every_call=every_call)
        if recording is None:
            recording = read(path, detail=detail, every_call=every_call, progress=progress)
            if keep_frames and entry.is_cacheable:
                background.submit(entry.store_recording, recording, detail)
        yield recording


def _analyse(recording: "Recording", request: Request, *, cache: bool) -> "Analysis":
    from traceql.analysis.trace import Analysis  # loads Polars, which a large read has overlapped with its workers

    graphs = (
        load_analysis(request.graph_trace, Request(request.settings, Detail.COST), cache=cache)
        if request.graph_trace
        else None
    )
    return narrowed(Analysis(recording, request.settings, graphs), request)


def narrowed(analysis: "Analysis", request: Request) -> "Analysis":
    """The part that the request asks for."""
    from traceql.analysis.timeline import slicing  # loads Polars

    if request.steps is not None:
        analysis = slicing.by_steps(analysis, range(*request.steps))
    return analysis if request.range is None else slicing.by_range(analysis, request.range)


def load_analysis(path: str, request: Request, *, cache: bool = True, progress: Progress | None = None) -> "Analysis":
    entry = Entry(path, enabled=cache)
    try:
        with _recording(path, request.detail, entry, progress, keep_frames=True, every_call=True) as recording:
            analysis = _analyse(recording, request, cache=cache)
    except TraceError as error:
        raise failure(FileError(valid_unicode(path), str(error))) from None
    if entry.is_cacheable:
        trim()
    return analysis


def digest_of(analysis: "Analysis", request: Request) -> Digest:
    from traceql.diagnosis import digesting  # these load Polars, which a cached digest does without

    return digesting.digest_of(analysis, request)


def reduce_file(
    path: str, request: Request, *, cache: bool, keep_frames: bool = False, progress: Progress | None = None
) -> Digest | FileError:
    """What every engine runs for each file. Nothing that a file holds may stop the others."""
    entry = Entry(path, enabled=cache)
    if cached := entry.digest(request):
        return cached
    if 0 < expanded_size(path) < _MODEST_BYTES:
        keep_freed_memory()
    else:
        share_freed_memory()
    # Any call may be the one that `step` or `without` names, and a slice counts its own calls.
    names_calls = request.settings.step or (request.asked and request.asked.without)
    every_call = bool(names_calls or request.steps or request.range)
    try:  # ranks are compared by their kernels' shapes
        with _recording(
            path,
            request.detail if request.ranks == 1 else Detail.ALL,
            entry,
            progress,
            keep_frames=keep_frames,
            every_call=every_call,
        ) as recording:
            digest = digest_of(_analyse(recording, request, cache=cache), request)
    except TraceError as error:
        return FileError(valid_unicode(path), str(error))
    except MemoryError:
        return FileError(valid_unicode(path), "It does not fit in memory; record fewer steps, or use a larger machine.")
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Polars is no Exception
        return FileError(valid_unicode(path), unexpected(error))
    entry.store_digest(request, digest)
    return digest
