"""Reduce many files to digests: in this process, in local workers, or on Ray. All run `reduce_file`."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Literal

from traceql.model.digest import Digest, Request
from traceql.model.errors import UsageError
from traceql.model.summary import FileError
from traceql.model.wording import valid_unicode
from traceql.readers.source import Progress, expanded_size
from traceql.running.cache import Entry, trim
from traceql.running.loading import reduce_file
from traceql.system.cores import available_cores
from traceql.system.tuning import on_one_core
from traceql.system.workers import map_in_workers
from traceql.vocabulary.files import REPORT_SUFFIXES

Engine = Literal["local", "ray"]
_WORKERS_FROM_BYTES = 64 << 20
_ONE_CORE_BYTES = 16 << 20  # in a smaller file, no query is long enough to gain from a second core
_FILE_OVERHEAD_BYTES = 6 << 20  # analysing any file costs about as much as reading this many bytes
_WORKER_BYTES = 250 << 20
_DIED = "The worker that read it died twice, most likely for lack of memory; inspect this file by itself."


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How files are read. None of it changes a result."""

    cache: bool = True
    engine: Engine = "local"
    address: str | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if self.engine not in ("local", "ray") or (self.address and self.engine != "ray"):
            raise UsageError("The engine is `local` or `ray`, and only `ray` takes an address; pass --engine ray.")


def reduce_files(paths: list[str], request: Request, reading: Reading) -> list[Digest | FileError]:
    """A digest or an error for each path: from the cache, from workers where those pay, or else read here."""
    cache, progress, is_alone = reading.cache, reading.progress, len(paths) == 1
    results: dict[str, Digest | FileError] = {}
    if not is_alone:
        results = {path: found for path in paths if (found := Entry(path, enabled=cache).digest(request))}
    files = [path for path in paths if path not in results and _can_be_opened_elsewhere(path)]
    for index, (_, result) in enumerate(_reduce_elsewhere(files, request, reading)):
        (result.summary if isinstance(result, Digest) else result).path = valid_unicode(files[index])  # as it was given
        results[files[index]] = result
        if progress:
            progress(len(results) / len(paths))
    unread = [path for path in dict.fromkeys(paths) if path not in results]
    with on_one_core() if all(map(_is_small, unread)) else nullcontext():
        for path in unread:
            results[path] = reduce_file(
                path, request, cache=cache, keep_frames=is_alone, progress=progress if is_alone else None
            )
    if cache:
        trim()
    return [results[path] for path in paths]


def _is_small(path: str) -> bool:
    """A pipe's size is unknown, and so is that of the export which nsys will make of a report."""
    return 0 < expanded_size(path) < _ONE_CORE_BYTES and not path.endswith(REPORT_SUFFIXES)


def _can_be_opened_elsewhere(path: str) -> bool:
    """A pipe can be read by this process only."""
    return (Path(path).is_file() or Path(path).is_dir()) and not path.startswith("/dev/")


def _reduce_elsewhere(files: list[str], request: Request, reading: Reading) -> Iterator[tuple[str, Digest | FileError]]:
    """The files' results from other processes; none if the files are too small to be worth starting any."""
    reduce = partial(reduce_file, request=request, cache=reading.cache)
    absolute = [str(Path(path).absolute()) for path in files]
    died = partial(FileError, message=_DIED)
    if reading.engine == "ray" and files:
        from traceql.running.ray_engine import map_on_ray

        count = _worker_count(files)
        yield from map_on_ray(reduce, absolute, address=reading.address, local_workers=count, on_death=died)
    elif len(files) > 1 and sum(expanded_size(path) + _FILE_OVERHEAD_BYTES for path in files) >= _WORKERS_FROM_BYTES:
        count = _worker_count(files)
        import_module("numpy")  # once for all workers, if they are forked
        threads = {"POLARS_MAX_THREADS": str(max(1, available_cores() // count))}
        results = map_in_workers(reduce, absolute, workers=count, ahead=8 * count, on_death=died, variables=threads)
        yield next(results)
        import_module("traceql.diagnosis.report")  # for the job's findings, while the workers are still busy
        yield from results


def _worker_count(paths: list[str]) -> int:
    """As many as there are cores, and room for with the largest files open at once."""
    room, count = _available_memory(), 0
    for size in sorted(map(expanded_size, paths), reverse=True)[: available_cores()]:
        room -= _WORKER_BYTES + size
        count += room >= 0
    return max(count, 1)


def _available_memory() -> int:
    import psutil

    available = int(psutil.virtual_memory().available)
    try:  # a container's limit
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return available
