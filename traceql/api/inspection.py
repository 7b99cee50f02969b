"""`traceql.inspect` and its result."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from traceql.running.engines import Engine, Reading, reduce_files
from traceql.running.assembly import assemble
from traceql.running.loading import digest_of, load_analysis
from traceql.running.paths import PathLike, all_traces, failure, find_traces
from traceql.api.trace import Trace, analysis_of
from traceql.model.errors import UsageError
from traceql.model.settings import Settings, load_settings
from traceql.model.summary import Digest, FileError, Finding, Report, TraceSummary, by_importance

if TYPE_CHECKING:
    import polars as pl

    from traceql.analysis.trace import Analysis

Sources = Trace | PathLike | Iterable[Trace | PathLike]
Loader = Callable[[], "Analysis"]


class Inspection:
    """What `traceql.inspect` found. Frames are computed when first asked for."""

    def __init__(self, results: list[tuple[Digest | FileError, Loader | None]], settings: Settings) -> None:
        self._report: Report
        self._report, self._digests = assemble([result for result, _ in results], settings)
        self._loaders = [loader for result, loader in results if isinstance(result, Digest) and loader]

    @property
    def findings(self) -> list[Finding]:
        """Those of every trace and of the job: errors first, then by the time at stake."""
        own = (finding for trace in self._report.traces for finding in trace.findings)
        return sorted([*own, *self._report.findings], key=by_importance)

    @property
    def traces(self) -> list[TraceSummary]:
        """For each trace, the fields that `--json` has."""
        return self._report.traces

    @property
    def errors(self) -> list[FileError]:
        """The files that could not be read."""
        return self._report.errors

    @cached_property
    def steps(self) -> "pl.DataFrame":
        """A row for each step of each process."""
        return self.table("steps")

    def table(self, name: str) -> "pl.DataFrame":
        """Any table that SQL can name, such as `kernels_by_class` or `gaps`."""
        from traceql.api.sql import tables_of

        return tables_of(self._analyses(), [name], several=len(self._loaders) > 1)[name]

    def to_dict(self) -> dict[str, Any]:
        """What `traceql inspect --json` prints."""
        report: dict[str, Any] = msgspec.to_builtins(self._report)
        return report

    def to_markdown(self) -> str:
        from traceql.reports.markdown import inspection_markdown

        return inspection_markdown(self._report)

    def to_html(self) -> str:
        """A page with plots that works offline."""
        from traceql.reports.page import inspection_page

        return inspection_page(self._report, self._digests, lambda index: self._loaders[index]())

    def __repr__(self) -> str:
        from traceql.reports.terminal import plain
        from traceql.reports.text import inspection_text

        return plain(lambda screen: inspection_text(screen, self._report))

    def _repr_html_(self) -> str:
        from traceql.reports.html import inspection_fragment

        return inspection_fragment(self._report)

    @cached_property
    def _only(self) -> "Analysis":
        if len(self._loaders) != 1:
            raise UsageError(f"This needs one trace and there are {len(self._loaders):,}; pass one of them.")
        return self._loaders[0]()

    def _analyses(self) -> Iterator["Analysis"]:
        return iter([self._only]) if len(self._loaders) == 1 else (load() for load in self._loaders)


def as_list(sources: Sources) -> list[Trace | PathLike]:
    return [sources] if isinstance(sources, Trace | str | os.PathLike) else list(sources)


def inspect_paths(
    arguments: Iterable[PathLike], settings: Settings, reading: Reading, *, hold: bool = False
) -> Inspection:
    """Unreadable files become `errors`. With `hold`, a lone file is kept in memory, and raises if it is unreadable."""
    paths, errors = find_traces(arguments)
    if hold and len(paths) == 1 and not errors and reading.engine == "local":
        return _of_analyses(
            [load_analysis(paths[0], settings, cache=reading.cache, progress=reading.progress)], settings
        )

    def loader(path: str) -> Loader:
        return lambda: load_analysis(path, settings, cache=reading.cache)

    results = zip(reduce_files(paths, settings, reading), map(loader, paths), strict=True)
    return Inspection([*results, *((error, None) for error in errors)], settings)


def inspect(
    source: Sources,
    *,
    step: str | None = None,
    cache: bool = True,
    engine: Engine = "local",
    address: str | None = None,
) -> Inspection:
    """Analyse a trace, a file, a directory or a glob, or a list of those.

    Raises `TraceError` if nothing could be read; otherwise unreadable files are in the result's `errors`.
    """
    sources, settings = as_list(source), load_settings(step=step)
    paths = [one for one in sources if not isinstance(one, Trace)]
    if len(paths) < len(sources):
        return _of_analyses([analysis_of(one, step, cache=cache) for one in each_trace(sources)], settings)
    result = inspect_paths(paths, settings, Reading(cache=cache, engine=engine, address=address), hold=True)
    if not result.traces:
        raise failure(result.errors[0])
    return result


def each_trace(sources: Sources) -> list[Trace | str]:
    """Loaded traces as they are, and directories and globs as their files."""
    given = as_list(sources)
    loaded, paths = (
        [one for one in given if isinstance(one, Trace)],
        [one for one in given if not isinstance(one, Trace)],
    )
    return [*loaded, *(all_traces(paths) if paths or not loaded else [])]


def _of_analyses(analyses: list["Analysis"], settings: Settings) -> Inspection:
    return Inspection([(digest_of(analysis), _holding(analysis)) for analysis in analyses], settings)


def _holding(analysis: "Analysis") -> Loader:
    return lambda: analysis
