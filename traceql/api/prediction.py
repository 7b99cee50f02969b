"""`traceql.whatif` and its result."""

import math
import os
from collections.abc import Iterable, Mapping
from statistics import median

from msgspec.structs import replace

from traceql.analysis.jobs.grouping import group_jobs
from traceql.analysis.replay.changes import Change
from traceql.analysis.replay.whatif import by_arithmetic, by_replay
from traceql.analysis.steps.timed import TimedProcess
from traceql.analysis.steps.traced import TracedProcess
from traceql.api.result import Result
from traceql.api.trace import AnySources, request_for, sources_of
from traceql.model.columns import Detail
from traceql.model.digest import Digest
from traceql.model.errors import TraceError, UsageError
from traceql.model.settings import Settings
from traceql.model.summary import FileError, Holder, Option, WhatIfReport
from traceql.model.wording import valid_unicode
from traceql.reports.results import whatif_sections
from traceql.reports.sections import Section
from traceql.running.assembly import unmatched_step
from traceql.running.engines import Reading, reduce_files
from traceql.running.loading import digest_of
from traceql.running.paths import PathLike, failure
from traceql.running.settings import check_pattern
from traceql.running.sources import Sources

MOST_RANKS = 16


class WhatIf(Result[WhatIfReport]):
    """What a change would do to the median steady step."""

    @property
    def before_ns(self) -> int:
        return self.report.before_ns

    @property
    def after_ns(self) -> int:
        return self.report.after_ns

    @property
    def speedup(self) -> float | None:
        """None if no time at all is left."""
        return self.report.speedup

    @property
    def bottleneck(self) -> str | None:
        """The largest kind on the new critical path; None for a log."""
        return self.report.bottleneck

    @property
    def held_by(self) -> list[Holder]:
        """Each kind on the new critical path, the largest first."""
        return self.report.held_by

    @property
    def menu(self) -> list[Option]:
        """If no change was given: changes to consider, the best first."""
        return self.report.menu

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the prediction."""
        return self.report.warnings

    def _sections(self, *, brief: bool) -> list[Section]:
        return whatif_sections(self.report, brief=brief)


def whatif(
    source: AnySources,
    *,
    faster: Mapping[str, float] | None = None,
    without: str | Iterable[str] | None = None,
    graphs: bool = False,
    overlap: bool = False,
    step: str | None = None,
    cache: bool = True,
    graph_trace: PathLike | None = None,
    settings: Settings | None = None,
) -> WhatIf:
    """Predict the step after a change, for a trace, a log or the ranks of one job. With no change, rank some.

    `faster` gives a factor for the GPU records whose name, class, operator or module match. `without` names parts of
    the breakdown, `straggler`, or host ranges, operators and calls. Raises `TraceError` where no prediction can be
    made.
    """
    change = _change(faster or {}, [without] if isinstance(without, str) else list(without or ()), graphs, overlap)
    request = replace(request_for(settings, step=step, graph_trace=graph_trace), detail=Detail.COST)
    sources, found = sources_of(source, request, cache=cache)
    analyses = [sources[index] for index in (_ranks_to_replay(sources) if len(sources) > 1 else [0])]
    path = valid_unicode(
        os.path.relpath(os.path.commonpath(map(os.path.abspath, found.paths)))
        if found.paths[1:]
        else analyses[0].recording.path
    )
    working = [process for analysis in analyses for process in analysis.traced if process.activity.has_launched_work]
    if request.settings.step and working and not any(process.has_steps for process in working):
        raise failure(unmatched_step(request.settings.step))
    try:
        if isinstance(main := analyses[0].main, TimedProcess):
            return WhatIf(by_arithmetic(path, main, change))
        lead = main if isinstance(main, TracedProcess) else working[0]
        report = by_replay(path, [lead, *(process for process in working if process is not lead)][:MOST_RANKS], change)
    except UsageError:
        raise
    except TraceError as error:
        raise failure(FileError(path, str(error))) from None
    if (total := max(len(sources), len(working))) > report.ranks:
        report.warnings.append(
            f"{report.ranks} of the {total:,} ranks were replayed; at most {MOST_RANKS} are, "
            "the slowest and the median among them."
        )
    if any(analysis.meta.damage for analysis in analyses):
        report.warnings.append("The file is damaged, so part of the step may be missing.")
    return WhatIf(report)


def _change(faster: Mapping[str, float], without: list[str], graphs: bool, overlap: bool) -> Change:
    for pattern in (*faster, *without):
        if not pattern:
            raise UsageError("An empty pattern matches everything; name what should change.")
        check_pattern(pattern)
    for pattern, factor in faster.items():
        if not isinstance(factor, int | float) or not 1e-6 <= factor < math.inf:
            raise UsageError(
                f"The factor for {pattern!r} is {factor!r}; give a number above 0, such as 2 for twice as fast."
            )
    return Change(tuple(faster.items()), tuple(without), graphs, overlap)


def _ranks_to_replay(sources: Sources) -> list[int]:
    """The slowest first; then, by the time that they take apart from waiting, the extremes and those evenly between."""
    timing = replace(sources.request, detail=Detail.TIMING)
    paths = [trace for trace in sources.traces if isinstance(trace, str)]
    held = [digest_of(trace, timing) for trace in sources.traces if not isinstance(trace, str)]
    digests: list[Digest] = []
    for result in (*held, *(reduce_files(paths, timing, Reading(cache=sources.cache)) if paths else [])):
        if isinstance(result, FileError):
            raise failure(result)
        if "empty" in result.meanings and result.summary.role != "frontend":
            raise failure(
                FileError(
                    result.summary.path,
                    "It is an empty capture, so there is nothing to replay; `traceql inspect` says why.",
                )
            )
        digests.append(result)
    workers = [at for at, digest in enumerate(digests) if "empty" not in digest.meanings]
    if len(group_jobs([digests[at] for at in workers], sources.request.settings.thresholds)) != 1:
        raise UsageError("These traces are not the ranks of one job; pass one trace, or the directory of one job.")

    def own_ns(at: int) -> float:
        return median([time for detail in digests[at].details for time in detail.own_ns if time] or [0])

    ordered = sorted(workers, key=own_ns)
    count = min(len(ordered), MOST_RANKS - 1)
    spread = [ordered[place * (len(ordered) - 1) // max(count - 1, 1)] for place in range(count)]
    slowest = max(workers, key=lambda at: (round(digests[at].summary.steps.median_ns or 0, -4), -own_ns(at)))
    return list(dict.fromkeys([slowest, *spread]))
